"""One rank of a job that streams a store through workers, and saves the ids that it got."""

import json
import sys
from pathlib import Path

import torch.distributed as dist
from torch.utils.data import DataLoader

from tensorvitals.samples import load

if __name__ == "__main__":
    store, out, context = sys.argv[1:]
    stream = load(store).stream(seed=3, fields=["id"])  # before the group exists
    dist.init_process_group("gloo")
    loader = DataLoader(stream, 16, num_workers=2, multiprocessing_context=context)
    ids = [n for batch in loader for n in batch["id"].tolist()]
    Path(out, f"{dist.get_rank()}.json").write_text(json.dumps(ids))
    dist.barrier()
    dist.destroy_process_group()
