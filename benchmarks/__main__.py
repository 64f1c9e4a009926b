"""Run the benchmarks, all or those named, with nothing else running on the machine."""

import argparse
import logging
import os
from collections.abc import Iterator

import torch

from benchmarks import (
    against_ddp,
    checks,
    large_models,
    limits,
    losses,
    optimizer_steps,
    over_connect,
    private_handles,
    real_models,
    scaling,
    scoring,
    slow_link,
    survival,
    tables,
    traffic,
)
from benchmarks.algorithms import bmuf, images, kfac, language, lars, untuned
from benchmarks.gpu.operators import device_operators
from benchmarks.real_jobs import WIKITEXT
from benchmarks.workloads import DATA, WORKERS


def optimizers(_: int) -> Iterator[str]:
    for record in optimizer_steps.run():
        yield (
            "{optimizer}.step on {model}: {sparkopt_ms:.1f} ms against timm's {timm_ms:.1f} ms, "
            "{speedup:.2f}x its speed"
        ).format(**record)


PARTS = {
    part.__name__: part
    for part in (
        *(against_ddp.whole_runs, against_ddp.cold_starts, against_ddp.steady_steps),
        *(slow_link.slow_link_steps, slow_link.slow_link_accuracy),
        *(scaling.rdd_steps, scaling.rows_tenfold, scaling.long_run),
        *(optimizers, device_operators),
        *(bmuf.bmuf_workers, bmuf.bmuf_defaults, bmuf.bmuf_on_rdd, untuned.untuned_programs),
        *(lars.lars_batches, kfac.kfac_race, language.novograd_transformer, language.ntasgd_lstm),
        *(limits.peak_memory, limits.first_step, limits.many_partitions),
        *(large_models.lora_memory, large_models.sharded_memory, large_models.scoring_memory),
        *(large_models.sharded_steps, large_models.pretrained_tuning),
        *(survival.large_state, survival.kills_on_rdd, survival.kills_on_barrier),
        *(private_handles.public_api, tables.wide_table),
        *(traffic.bytes_moved, traffic.exchange_times, traffic.optimizer_state),
        *(real_models.text_steps, real_models.recommender_steps, real_models.table_tenfold),
        *(losses.loss_steps, checks.check_cost, scoring.predict_time, scoring.embedding_time),
        *(over_connect.connect_race, over_connect.connect_peaks),
        *(over_connect.connect_long_run, over_connect.connect_short_history),
        over_connect.connect_bare_queries,
    )
}
_LANGUAGE = {"novograd_transformer", "ntasgd_lstm"}
_TEXTS = (
    (_LANGUAGE | {"text_steps", "embedding_time", "pretrained_tuning"}, WIKITEXT, "validation"),
    (_LANGUAGE, WIKITEXT.with_name("wikitext-2.test.txt"), "test"),
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=", ".join(PARTS))
    parser.add_argument("--rounds", type=int, default=3, help="repetitions, or seeds")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - PARTS.keys():
        parser.error(f"no such part: {', '.join(unknown)}")
    if not DATA.is_dir():
        parser.error(f"first run: sparkopt fashion-mnist IDX_DIR --output {os.path.relpath(DATA)}")
    names = {*(arguments.parts or PARTS)}
    for parts, path, split in _TEXTS:
        if parts & names and not path.is_file():
            parser.error(f"first save WikiText-2's {split} text as {os.path.relpath(path)}")
    if not images.FOLDER.is_dir():
        images.write()
    # One thread per worker, on loopback, for sparkopt and its peers alike.
    torch.set_num_threads(1)
    os.environ |= {
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "SPARK_LOCAL_IP": "127.0.0.1",
    }
    os.environ["PYSPARK_SUBMIT_ARGS"] = f"--master local[{WORKERS}] pyspark-shell"
    os.environ["PYTHONPATH"] = os.pathsep.join(
        [str(DATA.parents[1]), os.environ.get("PYTHONPATH", "")]
    )
    logging.getLogger("sparkopt").setLevel(logging.ERROR)

    lines = []
    for name in arguments.parts or PARTS:
        print(f"{name}:", flush=True)
        found = list(PARTS[name](arguments.rounds))
        print(*found, sep="\n", flush=True)
        lines += found
    print("\nMedians:", *lines, sep="\n")


if __name__ == "__main__":  # a pool's processes import this module again
    main()
