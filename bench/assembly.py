"""Print the assembly of a model's kernels for any tier, whatever this machine is."""

import platform
from pathlib import Path

import click
from common import model_or_generated
from variants import variants_for

from tflite_accel.cli.common import flags
from tflite_accel.ops.codegen.compiler import compile_assembly
from tflite_accel.ops.target.tiers import TIERS

_TIERS = {t.name: t for t in TIERS if t.name != "portable" or t.architecture == platform.machine()}


@click.command(help=__doc__)
@click.argument("tier", type=click.Choice(list(_TIERS)))
@click.argument("model", type=flags.EXISTING_FILE, required=False)
@click.option("--match", multiple=True, help="Only kernels with this word, such as gemm or rows=4.")
@click.option("--list", "only_names", is_flag=True, help="Name the kernels, without their code.")
@flags.threads
def main(
    tier: str,
    model: Path | None,
    match: tuple[str, ...],
    only_names: bool,
    threads: int,
) -> None:
    variants = variants_for(model_or_generated(model).read_bytes(), _TIERS[tier], threads)
    chosen = [variant for variant in variants if set(match) <= set(str(variant.kernel).split())]
    if not chosen:
        raise click.ClickException("No kernel matches; --list alone names them all.")
    for variant in chosen:
        print(f"// {variant.kernel}")
        if not only_names:
            print(compile_assembly(variant))


if __name__ == "__main__":
    main()
