"""The one exception for mistakes that the user can cure."""


class AnasynError(ValueError):
    """Bad input or settings. The message names the cause and, where there is one, the cure."""
