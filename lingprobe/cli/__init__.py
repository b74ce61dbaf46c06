"""Argument parsing and printing. Here are the options that commands share."""

import argparse


def add_machine_options(parser: argparse.ArgumentParser) -> None:
    add_device_options(parser)
    parser.add_argument("--backend", default="auto", help="auto (default), triton, numba, torch or reference")


def add_device_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--device", help="cpu, cuda, cuda:N or mps (default: a GPU if there is one)")
    add("--dtype", help="fp32, bf16, fp16 or fp64 (default: fp32 on a CPU, the checkpoint's own on a GPU)")


def penalty(text: str) -> float | str:
    try:
        return float(text)
    except ValueError:
        return text  # "auto", or something that the solver's settings will refuse
