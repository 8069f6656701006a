"""Time tilestep against the installed peers, on the suites or on your MODEL, and check every answer."""

import argparse
from contextlib import ExitStack
from dataclasses import asdict

import tilestep as ts
from tilestep.bench import report, suites
from tilestep.bench.interfaces import INTERFACES
from tilestep.bench.rows import Settings
from tilestep.cli import bench_model
from tilestep.cli.arguments import add_threads_argument, names, seconds, up_to
from tilestep.cli.model import add_model_arguments, refuse_without_model
from tilestep.files import replacing


def configure(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser, required=False)
    add = parser.add_argument
    add(
        "--suite",
        type=names,
        default="inference,repeat",
        metavar="NAME,...",
        help=f"any of {', '.join(suites.SUITES)} (default: %(default)s)",
    )
    add("--interface", choices=INTERFACES, default=Settings.interface, help="how to call us (default: %(default)s)")
    add_threads_argument(parser)
    add("--only", type=names, default=(), metavar="NAME,...", help="run only the rows or classes with these names")
    add("--peers", type=names, default=(), metavar="NAME,...", help="compare with these libraries only")
    add("--models", metavar="FOLDER", help="holds the models suite's files (default: fetch those that are published)")
    add("--sweep", type=up_to(10_000), metavar="N", help="draw N fresh shapes per class instead of the named ones")
    add("--seed", type=int, default=Settings.seed, metavar="S", help="seeds shapes and data (default: %(default)s)")
    add(
        "--budget",
        type=seconds,
        default=Settings.budget,
        metavar="SECONDS",
        help="time spent timing each row (default: %(default)s)",
    )
    add("--json", metavar="FILE", help="write every contestant's figures")
    add("--plot", metavar="FILE", help="draw the ratios, in the format of the suffix (needs matplotlib)")


def run(args: argparse.Namespace) -> int:
    from tqdm import tqdm

    if args.model:
        return bench_model.run(args)
    refuse_without_model(args, "precision")
    threads = 1 if INTERFACES[args.interface].one_thread else args.threads or ts.get_num_threads()
    settings = Settings(threads, args.interface, args.budget, args.sweep, args.seed, args.models, args.peers)
    rows = suites.select(args.suite, args.only, settings)
    if args.plot:
        report.check_plot_format(args.plot)
    with ExitStack() as outputs:
        # Opened first, so that a bad path costs no measurements.
        json_path = args.json and outputs.enter_context(replacing(args.json))
        plot_path = args.plot and outputs.enter_context(replacing(args.plot))
        results = []
        with tqdm(rows, unit="row", leave=False, disable=None) as progress:
            for row in progress:
                progress.set_description(row.name)
                results.append((row, row.measure()))
        print(report.table(results, {"interface": args.interface, "threads": threads, "seed": args.seed}))
        if json_path:
            report.write_json(results, asdict(settings), json_path)
        if plot_path:
            report.plot(results, plot_path)
    return int(any(result.ours.failure for _, result in results))
