"""Optional dependencies."""

import importlib.util

PACKAGES = {"torch": ["torch"], "transformers": ["torch", "transformers"]}


def require(feature: str, extra: str) -> None:
    for package in PACKAGES[extra]:
        if importlib.util.find_spec(package) is None:
            raise ModuleNotFoundError(
                f'{feature} needs {package}; install the extra: pip install "halfbyte[{extra}]"',
                name=package,
            )
