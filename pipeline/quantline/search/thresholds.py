"""Every threshold and budget of the search, each with its reason.

Budgets count multiply-accumulates (MACs), never seconds, so a busy machine does not change them.
"""

from dataclasses import dataclass

# The aim, as the SQNR of the worst slice.
DEFAULT_AIM_DB = 25.5  # new data scores up to 3 dB lower, and must still be `good` (20 dB)
INT4_AIM_DB = 21.5  # 4-bit weights were asked for, so it is enough to stay `good`
INT4_DECODER_AIM_DB = 15.0  # a divergence of about 0.1 nats, which is usual for 4-bit decoders
STATE_MARGIN_DB = 10.0  # errors in state come in rare bursts; new streams scored up to 6 dB lower
LIMIT_MARGIN_DB = 1.0  # the config's limit is judged on other samples than the search sees
LEAST_DEFAULT_DB = 22.5  # `good` with that margin, where the task's decisions are kept anyway
LEAST_BUDGET_DB = 12.0  # a budget on decisions may leave the model `degraded`, but not `broken`
ON_ACCELERATOR_DB = 21.0  # `good`, with a margin; for more, no node leaves an accelerator
MIN_COSINE_AIM = 0.5  # a `min_cosine` up to this allows more noise than signal, so it sets no aim
CLEARLY_ABOVE_AIM_DB = 6.0  # with this margin on the held-out samples, no others need to run
NEAR_AIM_DB = 3.0  # with more to spare, dynamic ranges and mild equalization are not worth a risk
NEAR_BEST_DB = 1.0  # the last dB that float can give costs the most speed, so stop short of it
WORTH_A_TIE_DB = 1.0  # so much is worth a slowdown that no timing could show
NEAR_BEST_WEIGHTS_DB = 0.5  # the same for float32 weights, which cost size
NEAR_BEST_16_BIT_DB = 0.5  # the same for 16-bit tensors, which cost less than float ones
# In LiteRT, converting a value to 16 bits and back takes about 7 ns. So do this many MACs:
WIDE_MACS_PER_VALUE, FLOAT_MACS_PER_VALUE = 10, 300  # in 16 bits, and in float
FEW_WIDE_VALUES = 1.5e5  # a millisecond
MAX_SIZE_RATIO = 0.38  # of the float weights; past it, the default aim would undo the size gain

# Budgets.
BUDGET_ERRORS = 0.5  # standard errors of margin for lost decisions; more often costs much speed
STRICT_BUDGET_ERRORS = 1.0  # the same where a count on `data_dir` will fail the run for any miss
ESTIMATE_NOISE_DB = 1.5  # by so much, chance can move one plan's estimate of lost decisions
SIMILAR_PLANS_DB, LEAST_POOLED_PLANS = 3.0, 3  # so many plans, this near in SQNR, pool theirs
MAX_HEADROOM_DB = 20.0  # what a model has that changes no decision with 16 times its error
MAX_OVERFIT_DB = 3.0  # a larger gap to the few held-out samples is more likely their bad luck
WORSE_SHARE = 0.3  # of the decisions that change, about so many more become wrong than right
PERPLEXITY_SHARE = 0.7  # of an allowed rise, for the divergence; the rest is for a text's luck
DROP_ERRORS = 1.3  # nine in ten labelled sets show a drop within this many standard errors
SPEED_MARGIN = 1.04  # the report times the model anew, and must find min_speedup met again
SIZE_MARGIN_BYTES = 2048  # for the metadata, and the nodes that the config adds at the ports

# The gain that a technique must show to be kept.
MIN_GAIN_DB = 0.05  # for one that costs nothing: just enough to be no accident of rounding
MIN_FREE_FLOAT_GAIN_DB = 0.1  # float that seems to cost no time here may cost some elsewhere
MIN_DYNAMIC_GAIN_DB = 0.5  # dynamic ranges make a sample's result depend on its batch
MIN_PER_TOKEN_GAIN_DB = 0.5  # per-token ranges add four passes over a layer's tensors
MIN_EQUALIZATION_GAIN_DB = 0.75  # it takes headroom from quiet channels, which new data may need
STRONG_EQUALIZATION = 4  # a predicted noise ratio of 6 dB, which is worth that risk at any margin
OWN_RANGE_METHOD_LOSS = 0.8  # of a tensor's loss under the common method; less gain may be luck

# A gain in standard errors.
CLEAR_GAIN_ERRORS = 3  # a larger gain or loss needs no more samples, however vague it is
HIDDEN_GAIN_ERRORS = 2  # this near to being kept, GPTQ's gain may hide in the activations' noise

# What is too small to be worth a trial.
MIN_DYNAMIC_SHARE = 0.01  # of the MACs; so little can as well go to float
MIN_ATTENTION_SHARE = 0.1  # of the MACs; less saves no more time than its conversions cost
MIN_TRANSFORMER_SHARE = 0.5  # of the MACs in matrix products, for a model with attention
MAX_HEAD_SHARE = 0.005  # of the MACs; a last layer this small costs no time in float
MOST_SINGLE_RECURRENT = 8  # recurrent layers that are tried one by one
MIN_VALUES_SEEN = 20_000  # of a tensor; with fewer, a tight range wins here and clips new data

# Time.
TIMING_NOISE = 1.05  # timings on a shared CPU vary this much, so closer ones are a tie
CLOSE_TIMING, MOST_TIMINGS = 0.1, 3  # so near to min_speedup, the median of three decides
CLEAR_SLOWDOWN = 1.1  # only a timing this far from what was predicted overrules it
SURELY_FASTER = (
    0.75  # with this share of the float time predicted and seen in trials, none is timed
)
WORTH_ACCURACY = 1.02  # a smaller speed-up is no reason to give up accuracy
FREE_SLOWDOWN = 1.01  # a predicted slowdown below this could never be measured
WORTH_PER_TOKEN_SEARCH = 1.03  # a smaller slowdown from float nodes is not worth a second search
ESTIMATED_INT8_SPEEDUP = 4  # where nothing can be timed: four int8 values fill one float32 lane

# Samples.
FIRST_LOOK = 4  # samples of a heavy model, after which a clear answer needs no more
FIRST_LOOK_DB = 3.0  # a gain or a margin is clear there if it is this large, beyond its errors
MAX_TRIAL_SAMPLES = 128  # however light the model; more hardly narrow that error
MAX_TRIAL_OUTPUT_BYTES = 2**28  # of float outputs, which are held in memory for all trials
COUNTING_BUDGET = 12  # times a trial's: decisions are rarer than values, so need more samples
VAGUE_ERROR_DB = 0.5  # a standard error above this needs more samples, unless the gain is clear
VALUES_PER_WEIGHT = 10  # with fewer in the fit samples, GPTQ could overfit them
MAX_SENSITIVITY_SAMPLES = 32  # a ranking only needs the order, which settles early

# The shares of `Effort.sensitivity` for rankings that cover less than all tensors.
BUDGET_ATTENTION, BUDGET_RANGES, BUDGET_WEIGHTS = 1 / 4, 1 / 2, 1 / 2

# The points of `explore`.
LEAST_POINTS, MOST_POINTS = 5, 8
STEPS_OF_A_SERIES = 5  # that are scored and timed, to pick the points from

# The rules of `effort: fast`.
MIN_LAYER_DB = 20.0  # a layer that is not `good` on its own cannot be part of a good model
FAST_AIM_DB = 23.0  # `good`, with a margin for how few samples check it
FAST_FIT_MACS, FAST_FIT_SAMPLES = 2.5e10, 16  # the budget, and the fewest that give usable ranges
FAST_REPORT_MACS, FAST_REPORT_SAMPLES = 3e10, 8  # the same for the report


@dataclass(frozen=True)
class Effort:
    trial: float  # MACs for scoring one plan
    least_samples: int  # for that, however heavy the model
    sensitivity: float  # MACs for ranking all tensors
    least_runs: int  # for that, if there are so many tensors; more are ranked in groups
    range_methods: tuple[str, ...] = ()  # tried against mse
    mixed_tensors: int = 0  # the most sensitive, each of which may get its own range method
    is_thorough: bool = False  # it tries what seldom gains, and each technique by itself


EFFORTS = {
    "fast": Effort(1.5e10, 4, 3e10, 18),
    "default": Effort(8e10, 10, 1.5e11, 160, ("minmax", "percentile"), 4),
    "max": Effort(4e11, 10, 2e12, 256, ("minmax", "percentile", "average", "kl"), 24, True),
}
