"""The commands, with a module for each that is named as it is typed."""

from __future__ import annotations

import os

import click

from ...hosts import installer
from ...hosts.startup import OPTIONS_VARIABLE
from . import bench, compile, exec, info, inspect, profile, run, verify


@click.group(
    commands=[
        run.run,
        bench.bench,
        profile.profile,
        inspect.inspect,
        verify.verify,
        compile.compile_models,
        info.info,
        exec.execute,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "show_default": True},
)
@click.version_option(package_name="tflite-accel")
def group() -> None:
    """Run, time and check TensorFlow Lite models with the tflite-accel delegate."""
    # In a shell that `tflite-accel exec` started, the baselines would get the delegate too.
    if os.environ.pop(OPTIONS_VARIABLE, None):
        installer.uninstall()
