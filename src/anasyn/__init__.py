"""Robust generative image classifiers: ask which class can best redraw an image.

Names load on first use, so that the command line starts without importing torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from anasyn.api.estimator import Estimator as Estimator
    from anasyn.api.evaluation import evaluate as evaluate
    from anasyn.api.export import export as export
    from anasyn.api.fitting import fit as fit
    from anasyn.api.loading import load as load
    from anasyn.classifiers.base import Classification as Classification
    from anasyn.classifiers.base import Classifier as Classifier
    from anasyn.classifiers.explanations import Explanation as Explanation
    from anasyn.configs import ABS as ABS
    from anasyn.configs import EABS as EABS
    from anasyn.configs import Atlas as Atlas
    from anasyn.configs import Code as Code
    from anasyn.configs import Latent as Latent
    from anasyn.configs import Tree as Tree
    from anasyn.data.datasets import load_data as load_data
    from anasyn.errors import AnasynError as AnasynError
    from anasyn.report.explanations import plot_explanations as plot_explanations
    from anasyn.report.plots import plot_evaluation as plot_evaluation
    from anasyn.robustness.presets import Preset as Preset
    from anasyn.robustness.results import Evaluation as Evaluation
    from anasyn.robustness.threats import Threat as Threat
    from anasyn.team import distributed as distributed

_HOMES = {
    "ABS": "configs",
    "AnasynError": "errors",
    "Atlas": "configs",
    "Classification": "classifiers.base",
    "Classifier": "classifiers.base",
    "Code": "configs",
    "EABS": "configs",
    "Estimator": "api.estimator",
    "Evaluation": "robustness.results",
    "Explanation": "classifiers.explanations",
    "Latent": "configs",
    "Preset": "robustness.presets",
    "Threat": "robustness.threats",
    "Tree": "configs",
    "distributed": "team",
    "evaluate": "api.evaluation",
    "export": "api.export",
    "fit": "api.fitting",
    "load": "api.loading",
    "load_data": "data.datasets",
    "plot_evaluation": "report.plots",
    "plot_explanations": "report.explanations",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'anasyn' has no attribute {name!r}")
    return getattr(importlib.import_module(f"anasyn.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
