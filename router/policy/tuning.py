"""Every tuned number of the policy, with its unit and its reason.

The values were chosen on the scenarios in `benchmarks/routing`, except for the random fleets'
reporting seeds. Run those after changing one.

Units, by the end of a name:

    _S       seconds
    _TOKENS  tokens
    _SHARE   a fraction, from 0 to 1
    _RISK    a probability
    _FACTOR  a multiple
    _GAIN    the weight of one new observation in a moving average
    _SCORE   score units: 1 is the cost of a typical request on its dearest backend
    _MISSES  expected missed budgets, which the class's miss penalty turns into score units
    _SCALES  error scales: a real time is N scales over its prediction about once in e**N

Other names end in the thing that they count.
"""

# Shortlist

# Up to this many endpoints of one kind and price are all scored. Each takes some tens of µs.
MAX_ALIKE_ENDPOINTS = 12
# Of more, this many are sampled. If a tenth have room, one sample in 150 has none of those.
SAMPLED_ENDPOINTS = 48
# So many of the sample are scored: the best by a rough estimate, and others at random.
BEST_ENDPOINTS, RANDOM_ENDPOINTS = 5, 2

# Filter

# The prompt's size is an estimate, so a context must have this much to spare.
CONTEXT_MARGIN_FACTOR = 1.05
# With no token limit, a context need only have room for a short answer.
SHORT_ANSWER_TOKENS = 128

# Score

# A request fits its budget if it is more likely to meet it than to miss it.
FIT_RISK = 0.5
# A smaller gain is not worth holding a request for, or scoring the dearer endpoints.
WORTHWHILE_SCORE = 0.1
# Smaller penalties are ignored, so that load is balanced among endpoints that are all safe.
NEGLIGIBLE_SCORE = 0.02
# Where nothing fits, less late is better. This is the charge for being e times over a limit.
LATENESS_MISSES = 0.25
# The charge for the last of a quota, which keeps it for requests that nothing else can serve.
QUOTA_SCARCITY_MISSES = 0.5
# Ties go to the least loaded endpoint. The charge for each sequence is too small to do more.
TIE_BREAK_SCORE = 1e-7
# In a tie, this much uncached prompt counts as one more sequence, which favours a warm cache.
TIE_BREAK_TOKENS = 1000
# A predicted latency that is twice as long counts as this many sequences. Below about this time,
# differences do not matter to a caller.
TIE_BREAK_SEQUENCES, TIE_BREAK_LATENCY_S = 100, 1.0
# A conversation stays on the endpoint that has its cache, unless another is this much less loaded.
TIE_BREAK_STAY_SEQUENCES = 150
# The typical request's cost is an average over about 50 requests.
TYPICAL_COST_GAIN = 0.02

# Queue

# A shorter hold would be over before the queue is next looked at.
MIN_HOLD_S = 0.03
# A hold ends while the risk that it adds is still this many times cheaper than a typical request.
HOLD_SAFETY_FACTOR = 10
# A request waits for a better score only if its risk after the wait leaves this much of the gain.
HOLD_KEPT_GAIN_SHARE = 0.5
# A request waits for a cheaper endpoint that is resting for at most this long, and this share of
# its slack. The rest is for another attempt, should that endpoint fail again.
MAX_WAIT_FOR_RETURN_S, RETURN_SLACK_SHARE = 60.0, 0.5
# It waits only for one that costs less than this share of the best that it has.
CLEARLY_CHEAPER_SHARE = 0.8
# A request that will miss its budget anyway waits no longer than this for a spent rate limit.
MAX_QUOTA_WAIT_S = 10.0
# With nowhere to spill, the misses that a request may cause: if it can be in time, and if not.
MAX_INTERFERENCE_MISSES = 0.25
LATE_MAX_INTERFERENCE_MISSES = 0.02
# A late request leaves this much of the running requests' slack for newcomers that can be in time.
LATE_HEADROOM_S = 0.3
# A late request waits while load adds this much risk, as newcomers would then miss too.
LATE_LOAD_RISK = 0.1
# With no `max_hold_s`, a request is overdue once both its budget and this time have passed.
OVERDUE_AFTER_S = 60.0
# To avoid starvation, this share of admissions goes to requests that are overdue.
OVERDUE_ADMISSION_SHARE = 0.2
# Held and late requests may fill this much of the queue. The rest is for those that must wait.
CROWDED_QUEUE_SHARE = 0.75
# A held request is decided again about this many times, at intervals within these bounds.
RECHECKS_PER_HOLD = 10
MIN_RECHECK_S, MAX_RECHECK_S = 0.04, 0.25
# A refused caller is told to come back after one residence time, within these bounds.
MIN_RETRY_AFTER_S, MAX_RETRY_AFTER_S = 1.0, 60.0
# How long a waiting request's reservation of quota lasts. It is renewed well within this time.
QUOTA_RESERVATION_S = 1.0
# After a bug in the policy, held requests are routed afresh this soon.
REROUTE_AFTER_BUG_S = 0.1

# Fairness

# Demand fades over this long. It spans many requests, and a team's burst is soon forgotten.
DEMAND_WINDOW_S = 10.0
# Use fades over this long. It must span several answers, or turns would favour long ones.
USE_WINDOW_S = 60.0
# Running answers are checked this often. One is overlong at this multiple of its prediction.
LONG_ANSWERS_CHECK_S, OVERLONG_FACTOR = 0.5, 1.5
# A team's answers are expected to reach at most this multiple of their mean length so far.
MAX_FURTHER_GROWTH_FACTOR = 10
# Answers do not all end together, so at their fullest they hold this much of their final lengths.
PEAK_LENGTH_SHARE = 0.95
# A team is over its share once it has asked for this much engine time beyond it, and until that
# has halved. Chance arrivals stay below it, and so much prefill at once fits an `interactive` TTFT.
SHARE_BURST_S = 1.0
# The part of its share that a team gets whatever the others' budgets. An engine's TPOT soars as it
# nears full load, so a whole share for one team would leave the others no tight budget at all.
ASSURED_SHARE = 0.7
# After having more than that, a team is due its assured part again within this time.
MAX_SHUT_OUT_S = 10.0
# However many light teams there are, they keep an engine no emptier than this.
ASSURED_LOAD_SHARE = 0.5
# Demand of this multiple of the capacity is a flood. Its rise is measured over this long.
FLOOD_FACTOR, FLOOD_ONSET_S = 1.5, 1.0
# Headroom is kept for a team for at least half this long after its last request.
TEAM_MEMORY_S = 60.0
# A team wants more for this long after one of its requests has had to wait or to spill.
DENIED_FOR_S = 1.0
# Shares are worked out this often, and as much less often again for each so many teams.
SHARE_UPDATE_S, SHARE_UPDATE_TEAMS = 0.1, 200
# A replica reports only its busiest teams on each backend, so that its report stays small.
MAX_REPORTED_TEAMS = 32
# A poll tries only so many of a model's lanes that are over their share: those next in turn.
MAX_OVER_SHARE_LANES = 8

# Headroom for teams within their share

# A flood may use this much of their slack before the first token, and of their TPOT limit.
HEADROOM_WAIT_SHARE, HEADROOM_TPOT_SHARE = 0.6, 0.75
# Steps stay short enough for this many to fit in that slack, as a first token takes a few.
HEADROOM_TTFT_STEPS = 12
# Of a whole-answer budget, this much of the slack is for the wait. The rest is for slower steps,
# in an answer this many times as long as expected.
HEADROOM_LATENCY_WAIT_SHARE, HEADROOM_ANSWER_FACTOR = 0.15, 2.0
# Their running requests keep this much slack for their own prefills, up to this interference.
HEADROOM_DELAY_S, HEADROOM_SCORE = 0.3, 0.3
# The chance that their request finds no slot or KV memory free.
HEADROOM_RISK = 0.01
# KV memory is left for running answers to grow by at least this much of their length.
HEADROOM_GROWTH_SHARE = 0.4
# Whatever their budgets, and even before any has come, no more prefill than this is sent ahead.
HEADROOM_BACKLOG_S = 1.0
# They do not give way, so the others' requests keep this much slack for each unit of their load.
OVER_SHARE_DELAY_S = 0.25

# Scaling

# Traffic is counted in periods about as long as an answer, and this much of it is replayed.
SCALING_PERIOD_S, SCALING_WINDOW_S = 10.0, 300.0
# The first advice comes after this many periods.
MIN_SCALING_PERIODS = 4
# About this many requests are counted in a period, so that the cost does not grow with traffic.
SAMPLED_REQUESTS = 300
# How long a new replica's speed takes to be learned, and its cache to fill.
WARM_UP_S = 40.0
# A change must save what a replica's start and warm-up cost, within this time, or within this many
# times `startup_s` if that is longer.
SCALING_PAYBACK_S, PAYBACK_STARTS = 3600.0, 4
# The multiples of the advised number that are tried, besides its neighbours.
SCALING_FACTORS = (0.5, 0.75, 0.9, 1.1, 1.25, 1.5, 2.0, 3.0)
# A replica is added when it would have saved the price of its start, which takes at least this
# long. It is removed when it has lost the price of this many starts.
LONGEST_BURST_S, SCALE_DOWN_STARTS = 180.0, 2.0
# For misses, and on a new gateway, a rise must be called for in each of the last so many minutes.
RISE_MINUTES = 2
# A trend is fitted to this many blocks, each longer than a conversation. Its slope counts only past
# this many standard errors, and raises the traffic that is expected by at most this factor.
TREND_BLOCKS, TREND_BLOCK_S, TREND_SIGMAS, MAX_GROWTH_FACTOR = 10, 240.0, 2.0, 1.5
# One step down removes at most this much of a fleet. Misses call for at most this multiple of the
# replicas that are serving, plus one.
MAX_SCALE_DOWN_SHARE, MAX_SCALE_UP_FACTOR = 0.25, 2
# After targets were missed, a fleet shrinks only to this part of the load at which they were.
SAFE_LOAD_SHARE = 0.9
# A smaller fleet must be expected to use no more than this part of the misses that are allowed.
SCALE_DOWN_MISS_RATIO = 0.5
# So few misses in a window never call for a replica.
MIN_ALLOWED_MISSES = 3.0
# An engine has room for a request while its risk is within this multiple of the misses that its
# target allows. Those are taken as at least this share, as no forecast is surer.
LOAD_LIMIT_RISK_FACTOR, MIN_LOAD_RISK = 2.0, 0.005
# About this much of engine time is work that lengthens steps. The rest holds a slot or memory.
WORK_SHARE = 0.9
# An engine's capacity at first, as a multiple of the model's. Misses begin before it is full.
SPILL_CAPACITY_FACTOR, MISS_CAPACITY_FACTOR = 1.0, 0.8
MIN_CAPACITY_FACTOR, MAX_CAPACITY_FACTOR = 0.05, 3.0
# Batches and queues absorb swings of up to this share of the usual load, so they cause no spill.
ABSORBED_LOAD_SHARE = 0.3
# How far the policy sorts tight and loose budgets onto different engines.
CLASSES_APART_SHARE = 0.4
# The part of recomputed prefill that is the same for any fleet, and its most, of the capacity.
FIXED_RECOMPUTE_SHARE, MAX_RECOMPUTE_SHARE = 0.75, 0.33
# The changes to its log that a fit tries, and the size that counts as much as the noise below.
CAPACITY_FACTOR_STEPS = (0.0, -0.02, 0.02, -0.07, 0.07, -0.2, 0.2, -0.5, 0.5, -1.0, -1.7)
CAPACITY_FACTOR_DRIFT = 0.2
# The shares of spill and of misses that the model is not expected to explain.
SPILL_NOISE, MISS_NOISE = 0.03, 0.007
# More misses than this share do not move the fit further.
MAX_FITTED_MISS_SHARE = 0.1

# Hedge

# The hedge budget starts with the cost of this many requests, and can save up this many.
HEDGE_OPENING_REQUESTS, HEDGE_MAX_REQUESTS = 5.0, 50.0
# The chance that an attempt hangs, which the error of ordinary times does not show.
HANG_RISK, PROBE_HANG_RISK = 0.003, 0.2
# Most attempts begin in time, so one is first checked when it is this late, and when its budget
# is no more than this multiple of its wait so far.
HEDGE_CHECK_SCALES, HEDGE_CHECK_BUDGET_FACTOR = 1.5, 3
# A backup starts early enough to be in time even if it runs this late.
BACKUP_MARGIN_SCALES = 2.0
# A backup that must start within this time starts now, as timers are not exact.
HEDGE_NOW_S = 0.02
# A hedge must gain this much beyond its own price, so that marginal ones leave the budget alone.
HEDGE_MIN_GAIN_SCORE = 0.5
# An answer that comes late, in place of none, is worth this much.
LATE_RESCUE_MISSES = 0.25
# A silent attempt that gets no backup is checked again, but not sooner than this.
MIN_HEDGE_RECHECK_S = 0.1

# Probe

# An idle endpoint is tried again when its last measurement is this old, and this many requests
# have gone elsewhere. The count doubles with each probe, so a slow endpoint costs ever fewer.
PROBE_AFTER_S = 15.0
PROBE_AFTER_REQUESTS, PROBE_AFTER_MAX_REQUESTS = 5, 100
# A busy endpoint is tried when its first tokens are this late, and nothing has come for as long.
HUNG_AFTER_S = 1.0
# A probe is a real request, so it must be likely to fit at the endpoint's best known speed.
PROBE_MAX_RISK = 0.2
# An endpoint that so many requests have skipped untried may be this much faster than its prior.
UNTRIED_REQUESTS, UNTRIED_SPEED_FACTOR = 40, 4

# Forecast

# A whole answer's risk is averaged over these runs, slowest first: (error scales, share of runs).
SLOW_RUNS = ((4.5, 0.03), (2.0, 0.22), (0.0, 0.75))
# Below this, the faster runs are not worked out.
NEGLIGIBLE_RISK = 1e-4
# A burst's prompts share a step, which widens an engine's TTFT error without giving it a long
# tail. Uncapped, that error would rule the engine out for even a loose whole-answer budget.
MAX_ENGINE_TTFT_ERROR_SCALE = 0.2
# Predicted TPOT is divided by the share of time left for decoding, so that must not reach 0.
MAX_PREFILL_SHARE = 0.8
# On a busy engine a request waits out half of the step under way, then takes its own.
BUSY_FIRST_TOKEN_STEPS = 1.5
# Each running answer needs this much KV room to grow into, or the engine preempts one.
KV_GROWTH_TOKENS = 64
# Nobody knows when a running answer will end, so a wait for its slot can be much longer than
# predicted: this often, and by this much.
LONG_QUEUE_RISK, LONG_QUEUE_FACTOR = 0.3, 3
# For the same reason, slack is counted with the predicted wait made this much longer.
SLACK_QUEUE_FACTOR = 2
# TPOT is a mean over many steps, so slack gives it only this share of TTFT's error scales.
SLACK_TPOT_SHARE = 0.5
# An answer that is already unusually long is assumed to grow by up to this much.
LONG_ANSWER_FACTOR = 1.2

# Interference

# A decision looks at no more running requests than this, so that its cost does not grow with load.
INTERFERENCE_MAX_REQUESTS = 24
# Steps can lengthen meanwhile, so no running request goes unchecked for longer than this.
INTERFERENCE_RECHECK_S = 5.0
# A slower step adds up: requests are checked if this many such steps could use up their slack.
INTERFERENCE_HORIZON_STEPS = 100
# Steps and prefills are assumed to run this late.
INTERFERENCE_MARGIN_SCALES = 1.5
# A request with this much risk is not worth protecting, and is skipped for a while.
HOPELESS_RISK, HOPELESS_SKIP_S = 0.95, 1.0

# Load

# The share of time that goes to prefill is averaged over this long.
PREFILL_SHARE_WINDOW_S = 5.0
# External load is forgotten if the engine's gauges are silent for this long.
GAUGE_TRUST_S = 10.0
# A reading can straddle a request's start or end, so one alone is only half believed.
EXTERNAL_LOAD_GAIN = 0.5
# Less external load than this is such an artefact.
MIN_EXTERNAL_SEQUENCES = 0.5
# Under wholly external load, a burst of its prefills can add this multiple to an answer's TPOT.
EXTERNAL_PREFILL_FACTOR = 1.0
# No engine has more requests, so a higher reading is a fault.
MAX_GAUGE_REQUESTS = 1_000_000
# Residence time is an average over about 20 attempts.
RESIDENCE_GAIN = 0.05
# Another replica's quota reading replaces ours only if it is this much later, as reports lag.
PEER_QUOTA_LEAD_S = 1.0
# A quota costs nothing extra while it stays fuller than this.
QUOTA_PLENTY_SHARE = 0.5

# Capacity

# What an unmeasured engine is assumed to hold, so that it is not flooded.
ASSUMED_SEQUENCES, ASSUMED_KV_TOKENS = 16, 65_536
# Longer steps than this mean small hardware, which is assumed to hold less, down to this share.
SMALL_ENGINE_STEP_S, SMALL_ENGINE_SHARE = 0.03, 0.25
# Load may grow to this multiple of the most that has been seen to run before it counts as a risk.
CAPACITY_GROWTH_FACTOR = 1.25
# The most risk of queueing that unproven load is charged.
UNPROVEN_LOAD_RISK = 0.5
# One sign of queueing can mislead, so a limit is believed briefly, then twice as long each time.
CAPACITY_TRUST_S, MAX_CAPACITY_TRUST_S = 5.0, 900.0
# Running this much above a believed limit disproves it.
CAPACITY_DISPROOF_FACTOR = 1.05
# After this many signs of a queue below the peak, over this long, the peak is measured anew.
SHRINK_QUEUES, SHRINK_AFTER_S = 6, 10.0
# A batch no more than this much above the peak has not passed it: token counts are estimates.
AT_PEAK_FACTOR = 1.02
# A first token is late at this many scales or this multiple over its prediction, plus a grace.
LATE_SCALES, LATE_MAX_FACTOR, LATE_GRACE_S = 4, 2.0, 0.05
# An unstreamed answer within this multiple of its prediction did not queue.
UNQUEUED_FACTOR = 1.1
# Above this KV usage, a queue is put down to memory and not to slots.
KV_FULL_SHARE = 0.9

# Speed

# Seconds for each unit of `Work`, in the order of its fields. The engines' are near those of a 70B
# model on two H100s, and Groq's are the medians of its reported timings.
SPEED_PRIORS_S = {
    "vllm": (0.02, 4e-6, 7e-5, 4e-10, 0.016, 1e-4, 5e-8),
    "tpu": (0.05, 4e-6, 7e-5, 4e-10, 0.016, 1e-4, 5e-8),
    "openai": (0.1, 3e-5, 3e-5, 2e-10, 0.014, 5e-5, 2e-8),
    "groq": (0.18, 7e-5, 0.0, 0.0, 0.0026, 0.0, 0.0),
}
# A weight stays within these multiples of its prior, which covers all hardware from CPUs up.
MIN_WEIGHT_FACTOR, MAX_WEIGHT_FACTOR = 1e-3, 1e4
# The starting variance of each log weight, and that which they share. Engines differ most in the
# cost of one more sequence: next to nothing on a GPU, and a good part of a step on a CPU.
WEIGHT_VARIANCES = (0.5, 0.5, 0.5, 0.5, 0.5, 3.0, 0.5)
SHARED_VARIANCE = 0.5
# The variance added each second. Weights mostly drift together, as when an engine is throttled.
WEIGHT_DRIFT_PER_S, SHARED_DRIFT_PER_S = 5e-5, 5e-4
# A hosted API varies from call to call, but its mean drifts less than an engine's.
HOSTED_DRIFT_FACTOR = 0.1
# A longer silence adds no more variance, or the next observation would replace the whole fit.
MAX_DRIFT_S = 120.0
# One wild observation moves the fit no further than one that is this far out.
MAX_INNOVATION_SIGMAS = 3
# The noise of an observation, as a log: a floor, plus this multiple of the learned error scale.
TTFT_NOISE, TPOT_NOISE, NOISE_SCALES = 0.1, 0.04, 2
# An engine's steps are steady, so a TPOT error above this is the fit's own, and is not noise.
MAX_ENGINE_TPOT_NOISE_SCALE = 0.1
# After this many fits, fitting more often than this costs CPU and tells nothing new.
WARM_FITS, MIN_FIT_INTERVAL_S = 100, 0.01
# Clocks and sockets blur any shorter time.
TIMING_RESOLUTION_S = 0.002
# An observation further than this from its prediction is an outlier, and counts as only this far,
# unless one of the last few was like it.
OUTLIER_FACTOR, OUTLIER_MEMORY_SAMPLES = 2.0, 4
# An answer was buffered if it had fewer chunks than this, within this share of its predicted time.
STREAMING_CHUNKS, AT_ONCE_SHARE = 4, 0.2
# Until answers show otherwise, a chunk may hold this many tokens. Each moves that by this much.
MAX_TOKENS_PER_CHUNK, CHUNK_GAIN = 16.0, 0.3
# The share of buffered answers is an average over about 100, so that one alone counts for little.
BUFFERED_SHARE_GAIN = 0.01

# Prediction error. A scale of 0.2 means that about one time in four is over 22% late.

TTFT_ERROR_SCALE, ENGINE_TPOT_ERROR_SCALE, HOSTED_TPOT_ERROR_SCALE = 0.2, 0.12, 0.2
# No prediction is trusted more than this.
MIN_ERROR_SCALE = 0.015
# The starting scale weighs as much as this many observations, and the average spans this many.
ERROR_PRIOR_SAMPLES, ERROR_WINDOW_SAMPLES = 3.0, 50
# One observation counts as at most this late.
MAX_ERROR_SCALES = 8
# Large errors keep traffic away, so nothing would correct them. They decay to these while idle.
IDLE_TTFT_ERROR_SCALE, IDLE_TPOT_ERROR_SCALE, IDLE_ERROR_DECAY_S = 0.15, 0.1, 10.0

# Lengths

# Each group keeps this many answers: enough to show its 99th percentile.
LENGTH_WINDOW_ANSWERS = 400
# A group is used from this many answers. The widest one is used from this many.
NARROW_GROUP_ANSWERS, WIDE_GROUP_ANSWERS = 16, 3
# Groups for each doubling of the token limit and of the prompt. Prompts smaller than this are one.
LIMIT_GROUPS_PER_DOUBLING, PROMPT_GROUPS_PER_DOUBLING, SMALL_PROMPT_BYTES = 2, 3, 256
# An answer may always be unlike those seen, so a wide prior weighs as much as this many answers.
LENGTH_PRIOR_ANSWERS = 0.5
# With no samples, an answer is assumed to be at most this multiple of the median.
UNSEEN_LONGEST_FACTOR = 8
# With no samples, a caller with a modest token limit probably uses it, so the median is put
# above the limit. It is at most this multiple of the default answer length.
UNSEEN_LIMIT_FACTOR, UNSEEN_MAX_FACTOR = 1.5, 2
# Few samples understate the range, so it is doubled at this many answers, and less after.
RANGE_DOUBLING_ANSWERS = 8
# The range leaves out the shortest answer in so many, and the longest in so many.
RARE_SHORT_ANSWERS, RARE_LONG_ANSWERS = 100, 200
# What a chat template adds to even an empty prompt.
TEMPLATE_TOKENS = 4
# A short prompt is mostly template, so it says little about tokens per byte. A prompt of this size
# moves the rate halfway: a caller's first prompt, and its later ones.
FIRST_PROMPT_HALFWAY_BYTES, PROMPT_HALFWAY_BYTES = 300, 30_000
# The most that one prompt moves its key's rate, and the rate that new keys start from.
MAX_PROMPT_GAIN, MAX_SHARED_PROMPT_GAIN = 0.9, 0.05
# No tokenizer is outside these.
MIN_TOKENS_PER_BYTE, MAX_TOKENS_PER_BYTE = 0.01, 2.0
# A caller's images tend to be alike, so each prompt moves their rate halfway.
MEDIA_GAIN = 0.5
# One prompt counts as at most this far from the known rate, and one answer as at most this many
# times the longest so far.
MAX_RATE_FACTOR, MAX_LENGTH_FACTOR = 2.0, 4

# Prefix cache

# The most blocks that are remembered of one endpoint: 33M tokens, in about 6 MB.
MAX_CACHE_BLOCKS = 65_536
# Groq keeps a prefix for two idle hours, but promises no hit.
HOSTED_CACHE_S, HOSTED_HIT_SHARE = 7200.0, 0.9
# A hosted API's hit share is an average over about ten requests.
HIT_SHARE_GAIN = 0.1
# The cache assumed of an engine that does not report its size, and how much larger it can prove.
ASSUMED_CACHE_TOKENS, MAX_UNREPORTED_CACHE_FACTOR = 262_144, 100.0
# One wrongly predicted prompt changes the log of an engine's cache size by this much.
CACHE_SIZE_GAIN = 0.05
# A cache can prove this small, as when it is off. Below the second share, evictions are free.
MIN_CACHE_SHARE, MIN_USEFUL_CACHE_SHARE = 0.01, 0.2
# An engine's hit counters are compared after this many prompts, if its queries are this near them.
CACHE_WINDOW_PROMPTS, CACHE_WINDOW_MISMATCH_SHARE = 8, 0.25
# The last prompt token is always computed, as it gives the first output token.
MAX_CACHED_SHARE = 0.999

# Conversations

# A prompt continues an earlier one if it has this much of it. Clients rewrite the end of a history.
SAME_CONVERSATION_SHARE = 0.8
# Gaps between turns are remembered for about this long, and summarised this often.
GAP_WINDOW_S, GAP_SUMMARY_EVERY_S = 600.0, 2.0
# A conversation that arrives on an engine must leave this much of the cache for the others to grow.
CACHE_HEADROOM_SHARE = 0.15
# A turn that spills costs about this much of its prompt's full price, as the API caches too.
SPILLED_TURN_SHARE = 0.4
# A new token is charged at most this multiple of its price, so that a cached turn can always stay.
MAX_EVICTION_FACTOR = 5.0
# Replicas repeat a prompt's blocks in their reports for this long, and report at most this many.
SHARE_USE_FOR_S, MAX_SHARED_USES = 0.5, 64

# Miss penalty

# Misses come in bursts, so a class aims to miss less than its target allows: by this many standard
# deviations of a count of misses in 100 requests. That is 0.7% for a target of 99%, and 9% for 90%.
MISS_MARGIN_SIGMAS = 0.3
# One miss raises the log of the penalty by this much.
MISS_PENALTY_GAIN = 0.3
# A lenient class has more misses, so each counts for less: the gain times the allowed share is at
# most this. Otherwise the penalty would swing faster than answers end.
MISS_PENALTY_RATE = 0.003
# Misses closer together than this share of their allowed spacing count partly as one.
MISS_BURST_SHARE = 0.15
# The penalty is a level divided by the allowed miss rate: at first, at least, and at most.
MISS_LEVEL_SCORE, MIN_MISS_LEVEL_SCORE, MAX_MISS_LEVEL_SCORE = 0.15, 0.05, 1.0
# Even a lenient class does not miss to save less than this.
MIN_MISS_PENALTY_SCORE = 0.2
# A target of 1 is treated as allowing this many misses, to keep the penalty finite.
MIN_ALLOWED_MISS_SHARE = 1e-4
