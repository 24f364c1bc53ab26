"""The hand-set constants of the heuristics: the setting `heuristics`."""

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from lhopt_env.settings import Settings

Pair = tuple[PositiveFloat, PositiveFloat]


class HeuristicSettings(Settings):
    # For protect_pretrained.
    trained_structure: PositiveFloat = 1.2
    """A model counts as pretrained above this structure. Random matrices have 1, and the pretrained MiniLM 1.9."""
    ceiling: PositiveFloat = 0.08
    """Its rate stays under this times RMS(w) / sqrt(width). More learns faster, and forgets more."""
    short_run: PositiveInt = 100
    """Past this budget the ceiling falls with the fourth root: a longer run has more steps in which to forget."""
    random_structure: PositiveFloat = 1.03
    """A matrix with less structure may be newly initialised."""
    random_deviations: NonNegativeFloat = 3
    """So may one within this many deviations of 1. Chance gives a deviation of 2 / (rows + columns)."""
    adapter_shape: PositiveFloat = 8
    """A low-rank adapter is at least this many times as long as it is wide."""
    hidden_starts: Pair = (1, 8)
    """The multiples of the ceiling at which a role starts: where it is trained, and where it is new."""
    embedding_starts: Pair = (0.25, 1)
    """A rare word's row takes full steps on few examples."""
    head_starts: Pair = (0.25, 32)
    """A new head has nothing to forget, but can still drown what lies below it."""
    vector_starts: Pair = (1, 1)
    new_rate: PositiveFloat = 0.25
    """In units of its own RMS, a new matrix starts no higher than this, which is as high as a run from scratch goes."""
    boost_band: tuple[float, float] = (-0.03, 0.018)
    """The boost rises while the cosine of gradient and last update is above this band, and falls while it is below."""
    boost_band_repeated: tuple[float, float] = (0.02, 0.06)
    """On repeated data, memorising keeps the cosine up too."""
    boost_gain: NonNegativeFloat = 12
    boost_per_step: NonNegativeFloat = 0.2
    """The largest log-factor. The cosine answers only once the momentum has, so a faster boost overshoots."""
    boost_per_decision: NonNegativeFloat = 0.55
    most_boost: PositiveFloat = 32

    # For the trackers of repeated data.
    marked_examples: PositiveInt = 64
    marking_steps: PositiveInt = 8
    enough_passes: PositiveFloat = 4
    """After this many passes their length is known well enough, and watching ends."""
    longest_pass: PositiveFloat = 0.3
    """Watching also ends if nothing has come back within this share of the budget: so few passes do little harm."""
    every_step: PositiveFloat = 2
    """Examples that come back at this share of the steps are a fixed problem, and not repeated data. Above 1
    none are."""
