"""anasyn as a scikit-learn classifier."""

import math
from dataclasses import fields, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from anasyn.api.fitting import fit
from anasyn.configs import DEFAULT_METHOD, Config, config_type
from anasyn.errors import AnasynError

STRAY_SHARE = 0.05
"""Of values far outside the training data's range. More than this means another scale."""
SCALE_GAP = 8
"""So does a brightest pixel this many times above or below those of training."""


class Estimator(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """Works with `clone`, `Pipeline`, `cross_val_score` and `GridSearchCV`.

    Images may be flat rows, in any units: the training data's range becomes [0, 1], unless it is
    uint8 or lies in [0, 1] already. A method's settings are the parameters `method__NAME`.

    Args:
        method: A name or a configuration, as for `anasyn.fit`.
        image_shape: For flat rows, (height, width) or (height, width, 3). Square by default.

    Attributes:
        model_: The trained anasyn model, which takes pixels in [0, 1].
    """

    def __init__(
        self,
        method: str | Config = DEFAULT_METHOD,
        *,
        image_shape: tuple[int, ...] | None = None,
        seed: int = 0,
        device: str = "cpu",
    ) -> None:
        self.method, self.image_shape, self.seed, self.device = method, image_shape, seed, device

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        settings = vars(self.method) if deep and isinstance(self.method, Config) else {}
        own: dict[str, Any] = super().get_params(deep=False)
        return own | {f"method__{name}": value for name, value in settings.items()}

    def set_params(self, **params: Any) -> Self:
        nested = [key for key in params if key.startswith("method__")]
        changes = {key.removeprefix("method__"): params.pop(key) for key in nested}
        super().set_params(**params)
        if changes:
            config = self.method if isinstance(self.method, Config) else config_type(self.method)()
            if unknown := changes.keys() - {field.name for field in fields(config)}:
                raise AnasynError(f"{min(unknown)} is not a setting of {config.name}.")
            self.method = replace(config, **changes)
        return self

    def fit(self, X: Any, y: Any) -> Self:
        X, y = validate_data(self, X, y, allow_nd=True)
        check_classification_targets(y)
        low, high = float(X.min()), float(X.max())
        self.range_ = (0.0, 1.0) if low >= 0 and high <= 1 + 1e-6 else (min(low, 0), high)
        self.dim_peak_ = float(np.quantile(X.reshape(len(X), -1).max(1), 0.05))
        if X.dtype == np.uint8:
            self.range_ = (0.0, 255.0)
        self.model_ = fit(
            self._images(X), y, self.method, seed=self.seed, device=self.device, progress=False
        )
        self.classes_ = self.model_.classes
        return self

    def predict(self, X: Any) -> NDArray[Any]:
        images = self._checked(X)
        return self.model_.predict(images)

    def predict_proba(self, X: Any) -> NDArray[Any]:
        """Nearly flat for an image that no class can redraw."""
        images = self._checked(X)
        return self.model_.classify(images).probabilities

    def _checked(self, X: Any) -> NDArray[Any]:
        check_is_fitted(self)
        X = validate_data(self, X, allow_nd=True, reset=False)
        (low, high), peak = self.range_, float(X.max())
        # A single image may be dark. One that just fits another usual scale is on that scale.
        shrunk = any(top / 4 < peak <= top < self.dim_peak_ / SCALE_GAP for top in (1, 255))
        stray = (np.abs(X - (low + high) / 2) > (high - low or 1)).mean() > STRAY_SHARE
        if shrunk or stray or peak - low > SCALE_GAP * (high - low or 1):
            raise AnasynError(
                f"These pixels reach {peak:g}, and so have another scale than the {low:g} to "
                f"{high:g} of fit. Scale them as you did then."
            )
        return self._images(X)

    def _images(self, X: NDArray[Any]) -> NDArray[Any]:
        low, high = self.range_
        images = ((X.astype(np.float32) - low) / (high - low or 1)).clip(0, 1)
        return images.reshape(len(X), *self._shape(X.shape[1])) if X.ndim == 2 else images

    def _shape(self, values: int) -> tuple[int, ...]:
        grey, colour = (math.isqrt(values),) * 2, (*(math.isqrt(values // 3),) * 2, 3)
        for shape in [self.image_shape] if self.image_shape else [grey, colour]:
            if math.prod(shape) == values:
                return tuple(shape)
        raise AnasynError(f"Rows of {values} values need an image_shape that holds that many.")
