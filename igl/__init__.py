"""How many dimensions does each layer of a causal language model need?"""

from typing import TYPE_CHECKING, Any

from igl.errors import IGLConfigError, IGLDependencyError, IGLError

__version__ = "0.1.0"
__all__ = ["IGLConfigError", "IGLDependencyError", "IGLError", "__version__", "measure"]

if TYPE_CHECKING:
    from igl.api import measure
else:

    def __getattr__(name: str) -> Any:
        """Import `measure` on first use: Hydra's plugin scan imports igl in every Hydra application."""
        if name != "measure":
            raise AttributeError(f"module 'igl' has no attribute {name!r}")
        from igl.api import measure

        return measure
