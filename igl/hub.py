"""Translate the errors of the Hugging Face libraries into one line that names the cause."""

from igl.errors import IGLConfigError, format_error


def translate_hub_error(kind: str, name: str, revision: str | None, error: BaseException) -> IGLConfigError:
    """Why the model or data set (`kind`) called `name` could not be downloaded."""
    from huggingface_hub import errors

    causes: list[BaseException] = [error]
    while causes[-1].__cause__ is not None:
        causes.append(causes[-1].__cause__)
    types = {base for cause in causes for base in type(cause).__mro__}
    statuses = {getattr(getattr(cause, "response", None), "status_code", None) for cause in causes}
    if errors.GatedRepoError in types:
        problem = f"is gated: ask for access at huggingface.co/{name}, then run `hf auth login`"
    elif errors.RevisionNotFoundError in types:
        problem = f"has no revision {revision!r}"
    elif errors.HFValidationError in types:
        problem = "was not found: it is neither a directory nor a Hub id"
    elif errors.RepositoryNotFoundError in types or statuses & {401, 404}:
        problem = "was not found as a directory or on the Hub: check the spelling, or log in if it is private"
    elif 403 in statuses:
        problem = "was not found, or access is denied (HTTP 403): check the spelling and your permissions"
    else:
        problem = f"is unreachable and not cached: check the network ({format_error(causes[-1])[:200]})"
    return IGLConfigError(f"{kind} {name!r} {problem}")


def translate_loading_error(name: str, error: Exception) -> IGLConfigError:
    """Why transformers could not load the config, tokenizer or weights of the model `name`."""
    problem = f"cannot be loaded as a causal language model: {format_error(error)[:400]}"
    if "trust_remote_code" in str(error):
        problem = "includes custom code: review it, then set model.trust_remote_code=true"
    return IGLConfigError(f"model {name!r} {problem}")
