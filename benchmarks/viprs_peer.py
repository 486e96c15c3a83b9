"""viprs on the files that gwas.py writes, with the same blocks of LD. It needs its own environment."""

import sys
import time
from pathlib import Path

import magenpy
import numpy as np
import viprs

folder, count = Path(sys.argv[1]), int(sys.argv[2])
magenpy.GWADataLoader(str(folder / "panel"), temp_dir=str(folder)).compute_ld(
    "block", output_dir=str(folder / "viprs"), ld_blocks_file=str(folder / "blocks")
)
for k in range(count):
    data = magenpy.GWADataLoader(
        ld_store_files=str(folder / "viprs/chr_*"),
        sumstats_files=str(folder / f"{k}.fastGWA"),
        sumstats_format="fastGWA",
        temp_dir=str(folder),
    )
    start = time.perf_counter()
    table = viprs.VIPRS(data).fit().to_table()
    np.savez(
        folder / f"viprs_{k}.npz",
        seconds=time.perf_counter() - start,
        id=table["SNP"].to_numpy(str),
        beta=table["BETA"].to_numpy(),
    )
