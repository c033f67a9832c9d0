"""Robust generative image classifiers: ask which class can best redraw an image.

>>> import anasyn
>>> train, test, _ = anasyn.load_data("digits")
>>> model = anasyn.fit(train.images, train.labels, anasyn.Atlas(updates=0), progress=False)
>>> bool((model.predict(test.images) == test.labels).mean() > 0.95)
True

The names are listed in `__init__.pyi`, and load on first use, so that the command line starts
without importing torch.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
