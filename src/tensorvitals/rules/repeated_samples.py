"""Detects a DataLoader that gives the same samples sooner or more often than it should."""

from typing import Any

from tensorvitals.core.findings import Finding
from tensorvitals.core.records import Fact
from tensorvitals.rules.engine.rule import Rule, ignores_losses

_MIN_BATCHES = 3
_MIN_SAMPLES = 8
_MIN_PAIRS = 32
_MAX_TRIAL_BATCHES = 100
_SIGMAS = 6


class RepeatedSamples(Rule):
    """Reports a DataLoader whose workers repeat samples or noise, or whose epochs begin alike.

    Each input of the model is judged separately, on the first batches of the first six epochs. A
    batch that the loop itself uses several times counts once. A loop that draws its own batches is
    reported if they recur together with the state of torch's generator.
    """

    kind = "repeated_samples"

    def prepare(self) -> None:
        self._severities: set[str] = set()
        self._restarts = 0  # the epochs that began like the one before

    @ignores_losses
    def notice(self, fact: Fact) -> list[Finding]:
        if fact.kind == "sample_recurrence":
            finding = self._between_workers(fact.data) or self._within_an_epoch(fact.data)
        elif fact.kind == "row_correlation":
            finding = self._shared_noise(fact.data)
        elif fact.kind == "pass_start":
            finding = self._between_epochs(fact.data)
        elif fact.kind == "replayed_draws":
            finding = self._replayed_draws(fact.data)
        else:
            return []
        if finding is None or self._severities & {"warning", finding.severity}:
            return []
        self._severities.add(finding.severity)
        return [finding]

    def _between_workers(self, data: dict[str, Any]) -> Finding | None:
        loader = data["loader"]
        workers = loader["workers"]
        if workers < 2 or not (loader["is_stream"] or loader["order"]):
            return None  # a custom sampler may repeat indices on purpose
        shared = [counts for counts in data["inputs"] if _is_shared(counts, loader)]
        if not shared:
            return None
        counts = shared[0]
        return self.finding(
            step=data["since"],
            where="",
            phase="input",
            message=f"The loader's {workers} workers give the same samples\n"
            f"In the first {data['batches']} batches, {counts['name']} had {counts['distinct']:,} "
            f"distinct values in {counts['samples']:,} samples. Of {counts['pairs']:,} equal "
            f"pairs, {counts['pairs'] - counts['pairs_in_one_worker']:,} came from two different "
            "workers.",
            advice=(
                "split the IterableDataset by get_worker_info().id, since each worker iterates "
                "over its own copy; and "
                if loader["is_stream"]
                else ""
            )
            + "seed any generator that the data set uses with get_worker_info().seed.",
        )

    def _shared_noise(self, data: dict[str, Any]) -> Finding | None:
        if data["sigmas"] < _SIGMAS or data["within"] < 3 * data["between"]:
            return None
        return self._describe(
            data,
            f"The loader's {data['workers']} workers draw the same random numbers",
            f"In the first {data['batches']} batches, the same row of different workers' batches "
            f"had a correlation of {data['within']:.2g} in {data['pairs']:,} pairs within a round "
            f"of the workers, and {data['between']:.2g} from one round to the next.",
            "each worker has a copy of any generator that the data set holds: seed it with "
            "get_worker_info().seed, and set no fixed seed in worker_init_fn.",
        )

    def _replayed_draws(self, data: dict[str, Any]) -> Finding:
        return self._describe(
            data,
            f"The same random numbers and batches come again after {data['lag']:,} steps",
            f"The loop draws from torch's generator, whose seed is {data['seed']}. Its state at "
            f"step {data['since']} was the same {data['lag']:,} steps later, and so were all "
            f"{data['batches']} batches that were compared.",
            "call torch.manual_seed only once. For a repeatable evaluation, give it a "
            "torch.Generator of its own, or seed it within torch.random.fork_rng().",
        )

    def _within_an_epoch(self, data: dict[str, Any]) -> Finding | None:
        counts = max(data["inputs"], key=lambda counts: counts["distinct"])
        is_repeated = _MIN_SAMPLES <= counts["distinct"] <= counts["samples"] / 2
        is_settled = data["batches"] >= min(32, data["loader"]["batches"] or 32)
        if not (data["loader"]["order"] and counts["is_continuous"] and is_repeated and is_settled):
            return None
        return self.finding(
            severity="note",
            step=data["since"],
            where="",
            phase="input",
            message="Different indices of the data set give the same samples\n"
            f"In the first {data['batches']} batches, {counts['name']} had {counts['distinct']:,} "
            f"distinct values in {counts['samples']:,} samples, although no index recurred.",
            advice="unless the data set repeats itself on purpose, check how __getitem__ uses its "
            "index, and whether it sets a seed.",
        )

    def _between_epochs(self, data: dict[str, Any]) -> Finding | None:
        loader = data["loader"]
        given = data["previous_batches"]
        is_same = data["same_batches"] >= _MIN_BATCHES and data["same_samples"] >= _MIN_SAMPLES
        is_whole = data["previous_is_exhausted"] or given == loader["batches"]
        evidence = (
            f"From step {data['since']}, {data['input']} was the same as at the start of the epoch "
            f"before, in all {data['same_batches']} batches that were compared."
        )
        if min(given, data["batches"]) < _MIN_BATCHES or not (is_same or data["is_same_epoch"]):
            return None
        if data.get("is_replayed"):
            return self._describe(
                data,
                "The loader shuffles, but its first epoch is replayed from memory",
                evidence,
                "itertools.cycle keeps the batches, with their order and augmentation. Unless that "
                "is intended, use `while True: yield from loader`.",
                "note",
            )
        self._restarts += 1
        if not is_whole and given <= _MAX_TRIAL_BATCHES and self._restarts == 1:
            return None  # a short trial, as to find the rate, and then the training itself
        if data["is_same_epoch"]:
            return self._describe(
                data,
                "The data is not reshuffled between epochs",
                f"The DistributedSampler was still at epoch {loader['epoch']} when the next epoch "
                f"began, at step {data['since']}, so it gives the same order again.",
                "call sampler.set_epoch(epoch) before each epoch.",
            )
        if loader["order"] == "shuffled":
            return self._describe(
                data,
                "The loader shuffles, but repeats the previous epoch",
                evidence,
                "seed the generators once, and not at the start of each epoch.",
            )
        # A trainer stops at the loader's length, without asking for a further batch.
        if not is_whole and (loader["batches"] or not loader["is_sized"]):
            # A stream may have been stopped exactly at its end.
            is_endless = loader.get("is_endless")
            end = "the end" if is_endless or loader["batches"] else "an end that could be seen"
            return self._describe(
                data,
                "Each epoch starts the data again from its beginning",
                f"{evidence} That epoch stopped after {given:,} batches, without reaching {end}.",
                "create the iterator once, outside the loop over epochs, or give each epoch "
                "another seed.",
                # Training on the first part of a finite data set is a common trial.
                "warning" if is_endless else "note",
            )
        return None

    def _describe(
        self, data: dict[str, Any], what: str, evidence: str, advice: str, severity: str = "warning"
    ) -> Finding:
        return self.finding(
            severity=severity,
            step=data["since"],
            where="",
            phase="input",
            message=f"{what}\n{evidence}",
            advice=advice,
        )


def _is_shared(counts: dict[str, Any], loader: dict[str, Any]) -> bool:
    """Return whether an input's values recur between workers, and hardly ever within one.

    By chance, as with few possible values or sampling with replacement, one pair in `workers` comes
    from a single worker.
    """
    workers = loader["workers"]
    if counts["repeated"] < _MIN_SAMPLES:
        return False
    if counts["pairs_in_one_worker"] > counts["pairs"] / (3 * workers):
        return False
    if counts["in_step"] >= max(counts["distinct"] / 2, _MIN_SAMPLES):
        return True
    # A finite stream that is cycled also moves between workers, but then nothing new arrives.
    return bool(
        loader["is_stream"]
        and counts["repeated"] >= max(_MIN_PAIRS, counts["distinct"] / 8)
        and counts["pairs_in_one_worker"] <= counts["pairs"] / (10 * workers)
        and counts["median_lag"] >= workers
        and counts["new_after_repeats"] >= counts["distinct"] / 4
    )
