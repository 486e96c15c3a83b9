import gc
import sys
import warnings

import jax
import typer

from vebjax.cli import demo, fit, predict, sumstats

app = typer.Typer(
    help="Empirical Bayes for linear regression: learn the distribution of the effects, and their posterior.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (demo.demo, fit.fit, sumstats.sumstats, sumstats.ld, predict.predict):
    app.command()(command)


def main() -> None:
    # A short run is mostly imports and tracing, a fifth of which would go on collections and on source locations.
    jax.config.update("jax_traceback_in_locations_limit", 0)
    gc.set_threshold(500_000)
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"  # type: ignore[assignment]
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]  # a name the terminal cannot show
    try:
        app()
    except (ValueError, OSError, MemoryError) as error:
        sys.exit(f"error: {' '.join(str(error).split())}")
    finally:
        gc.freeze()  # or the interpreter walks every object on its way out
