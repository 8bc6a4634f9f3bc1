"""How fast one endpoint is, fitted online.

Any part of an answer takes a weighted sum of the `Work` that the endpoint does meanwhile. An
extended Kalman filter fits the logarithms of the weights. That keeps them positive, makes errors
relative, and lets one prior serve engines whose speeds differ a hundredfold. The filter expects all
weights to drift together. So it follows an engine that turns slow within seconds, and keeps the
proportions between the weights, which took longer to learn.

A hosted API is the same model with no weight on what other requests do.
"""

from collections.abc import Iterable, Sequence
from math import copysign, exp, log, sqrt
from operator import mul

from backends.types import Kind
from router.policy import tuning
from router.policy.types import Work

# This many scales from the prediction, the risk is as good as 0.
_FAR_SCALES = 12
# These two only report a slowdown. The work is 1,000 tokens in and 200 out, in a batch of 8.
_TYPICAL_ANSWER = Work(1, 1000, 1000, 1000 * 500, 200, 200 * 8, 200 * 8 * 1100)
_FITS_TO_SETTLE = 6


class PredictionError:
    """How far real times run over their predictions: a log-logistic tail of learned scale."""

    __slots__ = ("_outlier", "_samples", "scale")

    def __init__(self, scale: float) -> None:
        self.scale = scale
        self._samples = tuning.ERROR_PRIOR_SAMPLES
        # For how many more observations the last outlier is remembered. Negative if it was fast.
        self._outlier = 0

    def believable(self, log_error: float) -> float:
        """An outlier counts in full only if it follows closely on another in the same direction."""
        limit, before = log(tuning.OUTLIER_FACTOR), self._outlier
        if abs(log_error) <= limit:
            self._outlier -= (before > 0) - (before < 0)
            return log_error
        self._outlier = int(copysign(tuning.OUTLIER_MEMORY_SAMPLES, log_error))
        return log_error if before * log_error > 0 else copysign(limit, log_error)

    def expect_faster(self) -> None:
        self._outlier = -1

    def add(self, log_error: float) -> None:
        # The mean overrun of a logistic variable is its scale times ln 2.
        overrun = min(max(log_error, 0.0) / log(2), tuning.MAX_ERROR_SCALES * self.scale)
        self._samples = min(self._samples + 1, tuning.ERROR_WINDOW_SAMPLES)
        self.scale = max(
            self.scale + (overrun - self.scale) / self._samples, tuning.MIN_ERROR_SCALE
        )

    def decay(self, usual_scale: float, kept: float) -> None:
        """Forget part of a scale that is above the usual one, and of the evidence for it."""
        if self.scale > usual_scale:
            self.scale = usual_scale + kept * (self.scale - usual_scale)
            self._samples = max(kept * self._samples, tuning.ERROR_PRIOR_SAMPLES)

    def risk(self, predicted_s: float, limit_s: float) -> float:
        """The chance that the real time is over the limit."""
        if limit_s <= 0:
            return 1.0
        scales = log(limit_s / predicted_s) / self.scale
        return 0.0 if scales > _FAR_SCALES else 1 / (1 + exp(scales))

    def factor(self, scales: float) -> float:
        """Real times exceed this multiple of their prediction about once in e**scales."""
        return exp(self.scale * scales)


class SpeedModel:
    def __init__(self, kind: Kind) -> None:
        prior = Work._make(tuning.SPEED_PRIORS_S[kind])
        self._kind = kind
        # The current fit, and the least that each weight has been.
        self.weights = self._best_weights = prior
        # Whether requests share a batch and slow each other. A hosted API's do not.
        self.batches = prior.prefill > 0
        self.observed_at: float | None = None
        self.tokens_per_chunk = tuning.MAX_TOKENS_PER_CHUNK
        # The share of streams that showed nothing until their answer was whole.
        self.buffered_share = 0.0
        self._lowest = [weight * tuning.MIN_WEIGHT_FACTOR for weight in prior]
        self._highest = [weight * tuning.MAX_WEIGHT_FACTOR for weight in prior]
        self._has_timed_decoding = False
        self._reset_confidence()

    def at_best(self, speed_up: float) -> "SpeedModel":
        """The endpoint at its fastest so far, with the usual errors."""
        best = SpeedModel(self._kind)
        best.weights = Work._make(weight / speed_up for weight in self._best_weights)
        return best

    def expect_recovery(self) -> None:
        """Keep the weights, but let one fast observation overrule them."""
        self._reset_confidence()
        self.ttft_error.expect_faster()
        self.tpot_error.expect_faster()

    def _reset_confidence(self) -> None:
        size, variances = range(len(self.weights)), tuning.WEIGHT_VARIANCES
        self._covariance = [
            [tuning.SHARED_VARIANCE + variances[i] * (i == j) for j in size] for i in size
        ]
        self._fits = 0
        self.ttft_error = PredictionError(tuning.TTFT_ERROR_SCALE)
        self.tpot_error = PredictionError(
            tuning.ENGINE_TPOT_ERROR_SCALE if self.batches else tuning.HOSTED_TPOT_ERROR_SCALE
        )

    def restore(self, weights: Work, ttft_scale: float, tpot_scale: float) -> None:
        """Start from a saved fit. The hardware may have changed since, so confidence stays low."""
        self.weights = self._bounded(weights)
        self.ttft_error, self.tpot_error = PredictionError(ttft_scale), PredictionError(tpot_scale)

    def decay_errors(self, idle_s: float) -> None:
        kept = exp(-idle_s / tuning.IDLE_ERROR_DECAY_S)
        self.buffered_share *= kept
        self.ttft_error.decay(tuning.IDLE_TTFT_ERROR_SCALE, kept)
        self.tpot_error.decay(tuning.IDLE_TPOT_ERROR_SCALE, kept)

    def seconds(self, work: Sequence[float]) -> float:
        total: float = sum(map(mul, self.weights, work))
        return total

    @property
    def typical_answer_s(self) -> float:
        return self.seconds(_TYPICAL_ANSWER)

    @property
    def is_settled(self) -> bool:
        """Whether the fit shows the endpoint's own speed, and no longer the prior."""
        return self._fits >= _FITS_TO_SETTLE

    def was_just_fitted(self, now: float) -> bool:
        since_s = now - (self.observed_at or 0.0)
        return self._fits > tuning.WARM_FITS and since_s < tuning.MIN_FIT_INTERVAL_S

    def learn_ttft(self, work: Work, took_s: float, now: float) -> None:
        error = self.ttft_error
        if self.was_just_fitted(now):
            error.add(error.believable(_log_error(took_s, self.seconds(work))))
        else:
            before = self.weights
            self._fit(
                work, took_s, error, tuning.TTFT_NOISE + tuning.NOISE_SCALES * error.scale, now
            )
            if not self._has_timed_decoding:
                # A first token holds hardly any decoding, so it is no proof that decoding is fast.
                self.weights = Work(*self.weights[:4], *map(max, self.weights[4:], before[4:]))

    def learn_tpot(self, work: Work, took_s: float, now: float) -> None:
        self._has_timed_decoding = True
        scale = self.tpot_error.scale
        if self.batches:
            scale = min(scale, tuning.MAX_ENGINE_TPOT_NOISE_SCALE)
        noise = tuning.TPOT_NOISE + tuning.NOISE_SCALES * scale
        self._fit(work, took_s, self.tpot_error, noise, now)

    def learn_unstreamed(self, work: Work, took_s: float, now: float) -> None:
        """Its error is put down to whichever took longer: the first token or the rest."""
        weights = self.weights
        ttft_s = weights.calls + (weights.own_prefill + weights.prefill) * work.own_prefill
        error = self.ttft_error if 2 * ttft_s > self.seconds(work) else self.tpot_error
        noise = tuning.TPOT_NOISE + tuning.NOISE_SCALES * error.scale
        self._fit(work, took_s, error, noise, now)

    def _fit(
        self, work: Work, took_s: float, error: PredictionError, noise: float, now: float
    ) -> None:
        """One Kalman update. `noise` is the standard deviation of such observations' log times."""
        idle_s = 0.0 if self.observed_at is None else now - self.observed_at
        drift_s = min(idle_s, tuning.MAX_DRIFT_S) * (
            1 if self.batches else tuning.HOSTED_DRIFT_FACTOR
        )
        shared_drift = drift_s * tuning.SHARED_DRIFT_PER_S
        self.observed_at = now
        self._fits += 1
        covariance = self._covariance
        for i, row in enumerate(covariance):
            # The variance of a weight that traffic never exercises must not grow for ever.
            if row[i] < tuning.WEIGHT_VARIANCES[i] + tuning.SHARED_VARIANCE:
                row[i] += drift_s * tuning.WEIGHT_DRIFT_PER_S

        # Each weight's share of the predicted time is the Jacobian of the log time.
        predicted_s = self.seconds(work)
        total_s = predicted_s + tuning.TIMING_RESOLUTION_S
        shares = [part_s / total_s for part_s in map(mul, self.weights, work)]
        drifted = shared_drift * sum(shares)
        cross_covariance = [sum(map(mul, row, shares)) + drifted for row in covariance]
        variance = sum(map(mul, cross_covariance, shares)) + noise * noise
        observed = _log_error(took_s, predicted_s)
        log_error = error.believable(observed)
        bound = tuning.MAX_INNOVATION_SIGMAS * sqrt(variance)
        innovation = max(min(log_error, bound), -bound)
        gains = [value / variance for value in cross_covariance]
        self.weights = self._bounded(map(mul, self.weights, [exp(it * innovation) for it in gains]))
        self._best_weights = Work._make(map(min, self._best_weights, self.weights))
        # An observation that was not fully followed is no reason to be surer of the fit.
        if innovation == observed:
            self._covariance = [
                [
                    cell + shared_drift - gain * value
                    for cell, value in zip(row, cross_covariance, strict=True)
                ]
                for row, gain in zip(covariance, gains, strict=True)
            ]
        # Only the error that is left after the update will recur.
        error.add(log_error * noise * noise / variance)

    def _bounded(self, weights: Iterable[float]) -> Work:
        return Work._make(map(min, map(max, weights, self._lowest), self._highest))


def _log_error(took_s: float, predicted_s: float) -> float:
    return log((took_s + tuning.TIMING_RESOLUTION_S) / (predicted_s + tuning.TIMING_RESOLUTION_S))
