"""A `.litertlm` on LiteRT-LM, through its optional wheel. Call it in a child process."""

from importlib.util import find_spec

from tac_opt.runtime.engines import RuntimeFailure, native_log

HOW_TO_INSTALL = "in a clone, pip install '.[lm]'"
_PROMPT = "The quick brown fox"
_TOKENS = 12


def is_installed() -> bool:
    """Without importing it."""
    return find_spec("litert_lm") is not None


def likeliest_text(path: str, backend: str) -> str:
    """How the model goes on from a short prompt, on the `CPU` or the `GPU`."""
    import litert_lm

    greedy = litert_lm.SamplerConfig(top_k=1)
    with native_log() as log:
        try:
            chosen = getattr(litert_lm.Backend, backend)()
            with (
                litert_lm.Engine(path, backend=chosen, cache_dir=":nocache") as engine,
                engine.create_session(sampler_config=greedy, max_output_tokens=_TOKENS) as session,
            ):
                session.run_prefill([_PROMPT])
                return "".join(session.run_decode().texts)
        except (RuntimeError, ValueError) as error:
            cause = " ".join(str(error).split()) or log().strip().rpartition("\n")[2]
            raise RuntimeFailure(f"LiteRT-LM cannot run it: {cause}") from None
