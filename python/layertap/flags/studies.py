"""The flags of the studies. Each public class's docstring is its command's help."""

from collections.abc import Iterable, Sequence
from dataclasses import field
from typing import Annotated, Any, Literal

from layertap.views.choices import Exclude, Join, Kind
from layertap_engine.config.ablations import Ablate
from layertap_engine.config.choices import DEFAULT_MODEL, Inputs, Names, PathLike
from layertap_engine.config.declare import Argument, Flag
from layertap_engine.config.flags import (
    SITE_NAMES,
    ControlTokensFlag,
    CorpusFlags,
    DeviceFlag,
    InputsArgument,
    LayersFlag,
    MatchFlag,
    MaxLengthFlag,
    ModelFlag,
    RevisionFlag,
    SpacingFlag,
    StartTokenFlag,
)
from layertap_engine.config.layers import Layers, Sites
from .shared import TRANSFORMS, CombineFlag, SpaceFlags, StoreArgument, StoreOrPath, StudyFlags, WorkFlags

ProbeName = Literal["linear", "mlp", "structural"]
ProbeTaskFlag = Literal["auto", "classify", "regress"]
Method = Literal["auto", "substitutes", "linkage", "kmeans"]
TaskFlag = Literal["auto", "classify", "tag", "answer", "choose", "coreference", "select", "summarise"]

# These are the defaults of flags that only some uses of a command take, and that are None until they are given.
TRIALS, RANK = 10, 128
EXAMPLES, EPOCHS, NEIGHBOURS, POSITIONS = 10_000, 5, 5, 512
MIN_TEXTS, MIN_TEXTS_IF_NAMED = 20, 5

_MinCountFlag = Annotated[int, Flag("How often a word must occur to be measured.")]
_OptionalStore = Annotated[StoreOrPath | None, Argument("A store, or its path.")]


class StatsFlags(SpaceFlags, WorkFlags):
    """Show each layer's anisotropy and rogue dimensions.

    Anisotropy is the mean cosine over all pairs of rows. Rogue dimensions are those that contribute the largest
    shares of that mean.
    """

    store: StoreArgument = field(kw_only=False)
    top: Annotated[int | None, Flag("The number of rogue dimensions to list.")] = 3


class ProbeFlags(SpaceFlags, StudyFlags):
    """Measure, in bits, what each layer says about a label.

    \b
    layertap probe --train train.store --dev dev.store --test test.store --target upos --control identity
    layertap probe treebank.store --target deprel --probe mlp --layers 8
    layertap probe bert.store gpt2.store --target feats.Number --plot number.png
    layertap probe stories.store --target rt --folds 5 --group-by story --covariates length,frequency

    The records of a STORE are split into train, dev and test. If you give several stores, each is probed in the same
    way, and the results are shown side by side. Features are always standardised, with the training split's statistics.
    """

    store: Annotated[
        StoreOrPath | Sequence[StoreOrPath] | None,
        Argument("A store or its path, or a list with one for each model to compare.", "[STORE]..."),
    ] = field(default=None, kw_only=False)
    train: Annotated[Any, Flag("The store to train on, in place of a single STORE.", "STORE", several=True)] = None
    dev: Annotated[
        Any,
        Flag(
            "The store that decides when training stops, and which trial wins. By default, a tenth of --train.",
            "STORE",
            several=True,
        ),
    ] = None
    test: Annotated[Any, Flag("The store to test on. By default, a tenth of --train.", "STORE", several=True)] = None
    split_by: Annotated[str | None, Flag("Split one store by a column that holds train, dev and test.", "COLUMN")] = (
        None
    )
    folds: Annotated[
        int | None,
        Flag(
            "Cross-validate in this many folds. By default, a small store gets 5 folds and a large one a single split."
        ),
    ] = None
    group_by: Annotated[
        str | None,
        Flag("Hold out whole groups of rows that agree in this column, such as stories or speakers.", "COLUMN"),
    ] = None
    target: Annotated[
        str | Iterable[str] | None,
        Flag(
            "The label to predict: upos, deprel, feats.Number, or any column of the rows, records or pairs. To "
            "regress on many targets at once, give a column of lists or a pattern such as 'voxel_*'.",
            "COLUMN",
            several=True,
        ),
    ] = None
    covariates: Annotated[
        Names,
        Flag(
            "For a regression: the columns of a baseline that each layer must improve on. If the store has no column "
            "named length or frequency, layertap computes it.",
            "A,B",
        ),
    ] = ()
    spillover: Annotated[
        int, Flag("Also use the --covariates of this many preceding rows in the same record.", minimum=0)
    ] = 0
    task: Annotated[
        ProbeTaskFlag,
        Flag("Whether to classify or to regress. auto regresses if the target's values look like measurements."),
    ] = "auto"
    exclude: Annotated[Exclude, Flag("Leave out the examples that have this label.", "LABEL")] = ()
    kind: Annotated[
        Kind | None,
        Flag("What one example is. By default it is a row. For `--target deprel` it is an arc: a word and its head."),
    ] = None
    pairs: Annotated[
        Any,
        Flag(
            "A table of pairs of rows to probe, with the columns record, first, second and the labels. Give one table "
            "for each store.",
            "FILE",
        ),
    ] = ()
    join: Annotated[Join, Flag("How the two vectors of an arc or a pair become one.")] = "concat"
    probe: Annotated[
        ProbeName,
        Flag(
            "The type of probe. mlp gives the tightest bound on the information. structural recovers the dependency "
            "tree, and takes no --target."
        ),
    ] = "linear"
    trials: Annotated[int | None, Flag(f"The number of MLPs to try. By default {TRIALS}.")] = None
    rank: Annotated[int | None, Flag(f"The rank of the structural probe. By default {RANK}.")] = None
    control: Annotated[
        str | Iterable[str],
        Flag("A control to compare with: identity, task, vectors:FILE or store:PATH[@LAYER].", "NAME"),
    ] = ()
    conditional: Annotated[bool, Flag("Also measure what each layer adds to layer 0.")] = False
    mdl: Annotated[bool, Flag("Also measure the minimum description length, with an online code.")] = False
    predictions: Annotated[
        PathLike | None, Flag("Save the test predictions, as Parquet, Arrow, CSV or JSONL.", "FILE")
    ] = None
    directions: Annotated[
        PathLike | None,
        Flag(
            "Save the direction in which the target grows in each layer, for --ablate or --steer in `extract`. The "
            "target must have two classes or be numeric.",
            "FILE",
        ),
    ] = None
    direction: Annotated[
        Literal["probe", "means"],
        Flag("Which direction to save: the probe's weights, or the difference between the class means."),
    ] = "probe"
    seed: Annotated[int, Flag("The seed for the split, the training and the intervals.", minimum=0)] = 0
    seeds: Annotated[
        int, Flag("Run with this many seeds, starting at --seed, and give the mean and the standard deviation.")
    ] = 1
    table: Annotated[
        PathLike | None, Flag("Save every score in a tidy table: CSV, Parquet, Arrow or JSONL.", "FILE")
    ] = None
    name: Annotated[
        str | Iterable[str],
        Flag("Rename a target, a control, the probe or one of several stores in the charts.", "KEY=NAME"),
    ] = ()
    device: DeviceFlag = "auto"


class GeometryFlags(SpaceFlags, StudyFlags):
    """Measure isotropy and contextuality, by layer.

    \b
    layertap geometry dev.store
    layertap geometry dev.store --transform zscore --transform abtt:3 --wordsim SimLex-999.txt

    "r² without top K" is the squared correlation between cosines with and without the top K dimensions. "explainable"
    is the share of the variance in a word's vectors that their first singular value explains, measured on a sample.
    A figure in brackets is adjusted: the same measure for all rows together has been subtracted from it.
    """

    store: StoreArgument = field(kw_only=False)
    transform: Annotated[Any | None, Flag(f"A transform to measure beside the raw vectors: {TRANSFORMS}", "NAME")] = (
        "zscore",
    )
    wordsim: Annotated[
        PathLike | Iterable[PathLike],
        Flag("Score each layer on a word similarity data set, which has two words and a rating on each line.", "FILE"),
    ] = ()
    match: MatchFlag = "casefold"
    min_count: _MinCountFlag = 5
    top: Annotated[int, Flag("The number of dimensions and words to list.")] = 5
    seed: Annotated[int, Flag("The seed for the samples behind r² and the explainable variance.", minimum=0)] = 0


class CompareFlags(SpaceFlags, StudyFlags):
    """Compare two models on one corpus, layer by layer.

    Give two stores, such as those from before and after fine-tuning. The result has linear CKA by layer and across
    layers, the mean cosine between each row's two vectors, and the words that changed most. The cosines are meaningful
    only if one model was derived from the other.
    """

    first: StoreArgument = field(kw_only=False)
    second: Annotated[StoreOrPath, Argument("Another store, with the same rows.")] = field(kw_only=False)
    fit_on: Annotated[
        Any, Flag("Fit the transform on this store. Give it once for both stores, or once for each.", "STORE")
    ] = ()
    match: MatchFlag = "casefold"
    min_count: _MinCountFlag = 5
    top: Annotated[int, Flag("The number of words to list.")] = 5
    sample: Annotated[int, Flag("The most rows to use for the CKA across layers.")] = 10_000
    seed: Annotated[int, Flag("The seed for the --sample.", minimum=0)] = 0


class SensesFlags(SpaceFlags, StudyFlags):
    """Cluster, disambiguate and compare the senses of a word.

    \b
    layertap senses corpus.store --word mouse
    layertap senses corpus.store --word mouse --by year --sentence "Click the mouse."
    layertap senses train.store --target sense --test test.store --layers 9-12 --combine sum

    Scores are given for every layer. Example sentences come from the highest one.
    """

    store: StoreArgument = field(kw_only=False)
    word: Annotated[str | None, Flag("The word to study. With --test, leave it out to test every word.", "WORD")] = None
    words: Annotated[
        PathLike | Iterable[str] | None, Flag("Another name for --word. It takes only one word.", "WORD")
    ] = None
    match: MatchFlag = "casefold"
    clusters: Annotated[
        int | None, Flag("The number of senses. By default, the silhouette score chooses a number from 1 to 8.")
    ] = None
    method: Annotated[
        Method,
        Flag(
            "How to cluster. substitutes clusters the words that a masked model predicts in the word's place. linkage "
            "and `kmeans` cluster the vectors. auto uses `substitutes` for a masked model's last layer, and `linkage` "
            "otherwise."
        ),
    ] = "auto"
    target: Annotated[
        str | None,
        Flag(
            "The column of gold sense labels. They score the clusters, and with --test they are the training labels.",
            "COLUMN",
        ),
    ] = None
    test: Annotated[
        Any,
        Flag(
            "Predict the senses in this store by nearest centroid. --where filters this store too.",
            "STORE",
            several=True,
        ),
    ] = None
    by: Annotated[
        str | None,
        Flag("Group the occurrences by this column, such as year or source, and measure the change.", "COLUMN"),
    ] = None
    sentence: Annotated[str | None, Flag("Find the occurrences nearest to the word in this sentence.", "TEXT")] = None
    model: Annotated[
        PathLike | None,
        Flag("The store's model, if it has moved. It is run for --sentence and for substitutes.", "ID|FOLDER"),
    ] = None
    top: Annotated[int, Flag("The number of sentences to quote in each list.")] = 3
    seed: Annotated[int, Flag("The seed for the clustering.", minimum=0)] = 0


class ChangeFlags(SpaceFlags, StudyFlags):
    """Rank words by how much their meaning changes between periods.

    \b
    layertap change corpus.store --by period
    layertap change corpus.store --by year --bin 10 --words mouse,cell --group-by article

    A word's score is its mean cosine distance between periods, minus its mean distance within them. The score is near 0
    if nothing changed. p comes from a permutation test. q is p corrected for the number of words tested.
    """

    store: StoreArgument = field(kw_only=False)
    by: Annotated[str, Flag("The column that holds the periods, or any other groups to compare.", "COLUMN")] = field()
    bin: Annotated[int | None, Flag("Put years or dates into periods of this many years.", "YEARS")] = None
    cuts: Annotated[
        str | int | Iterable[str | int] | None,
        Flag("Begin a new period at each of these numbers or dates.", "1900,1950-07-01"),
    ] = None
    words: Annotated[
        PathLike | Iterable[str] | None,
        Flag("The words to rank, or @FILE with one on each line. By default, all that are common enough.", "A,B"),
    ] = None
    match: MatchFlag = "casefold"
    group_by: Annotated[
        str | None,
        Flag("Treat all records with the same value in this column, such as an article, as one text.", "COLUMN"),
    ] = None
    min_count: Annotated[
        int | None,
        Flag(
            "Measure a word only in periods where at least this many texts have it. "
            f"By default {MIN_TEXTS}, or {MIN_TEXTS_IF_NAMED} with --words.",
            minimum=2,
        ),
    ] = None
    sample: Annotated[
        int | None,
        Flag(
            "The most texts to sample for a word in each period. By default, 1,000 divided by the number of periods, "
            "but at least 40 and at least twice --min-count.",
            minimum=2,
        ),
    ] = None
    permutations: Annotated[
        int | None,
        Flag(
            "The most permutations to try for a word. By default, 50 times the number of words, but at least 10,000 "
            "and at most 100,000."
        ),
    ] = None
    remove_shift: Annotated[
        bool, Flag("Before measuring, subtract the shift between periods that the commonest words share.")
    ] = False
    layers: Annotated[
        Layers | None,
        Flag(
            "The layers to score, such as 8 or 9-12. The highest of them ranks the words. By default, only the "
            "store's highest layer is scored.",
            "LAYERS",
        ),
    ] = None  # type: ignore[assignment]
    top: Annotated[int, Flag("The number of words to print. The JSON has all of them.")] = 20
    seed: Annotated[int, Flag("The seed for the samples and the permutations.", minimum=0)] = 0


class SearchFlags(SpaceFlags, StudyFlags):
    """Find the rows nearest to a query, or highest in a dimension.

    \b
    layertap search dev.store --sentence "Click the mouse." --word mouse --layers 8
    layertap search dev.store --row 1234 --transform zscore --where upos=VERB
    layertap search dev.store --sites neurons --layers 6 --dim 2021

    If the store was made with a sentence-transformers recipe, only the last layer is searched by default, because that
    layer is the sentence embedding.
    """

    store: StoreArgument = field(kw_only=False)
    row: Annotated[int | None, Flag("Find the rows nearest to this one. Rows count from 0.", minimum=0)] = None
    sentence: Annotated[str | None, Flag("Find the rows nearest to --word in this text.", "TEXT")] = None
    word: Annotated[
        str | None,
        Flag("The word whose first occurrence in --sentence is the query. A store of sentences needs none.", "WORD"),
    ] = None
    dim: Annotated[
        int | None, Flag("Find the rows where this dimension or neuron is highest. Dimensions count from 0.", minimum=0)
    ] = None
    top: Annotated[int, Flag("The number of rows to find in each layer.")] = 10
    model: Annotated[
        PathLike | None, Flag("For --sentence: where the store's model is, if it has moved.", "ID|FOLDER")
    ] = None


class _AnyPositionFlags(StudyFlags):
    """`position` runs one of three studies. Each has a class below, and refuses the flags that only the others have."""

    seed: Annotated[int, Flag("The seed for the splits, the moved words and the training.", minimum=0)] = 0
    device: DeviceFlag = "auto"


_PositionModelFlag = Annotated[
    Any,
    Flag(
        "A model whose position embeddings are compared. With --reordering, it is the model to run, and the "
        "default is BERT.",
        "ID|FOLDER",
    ),
]
_AllSitesFlag = Annotated[
    Sites | None,
    Flag(
        f"Which vectors of each layer to read: all, or some of {SITE_NAMES}. By default, all that a STORE has.", "SITES"
    ),
]


class AbsoluteFlags(SpaceFlags, _AnyPositionFlags):
    store: _OptionalStore = field(default=None, kw_only=False)
    sites: _AllSitesFlag = None
    folds: Annotated[int | None, Flag("For a STORE: cross-validate in this many folds, as probe does.")] = None


class EmbeddingFlags(_AnyPositionFlags):
    model: _PositionModelFlag = ()
    revision: RevisionFlag = None
    max_length: Annotated[
        int | None, Flag(f"For --model: the number of positions to compare. By default, up to {POSITIONS}.")
    ] = None
    top: Annotated[
        int | None, Flag(f"For --model: the number of nearest positions to list. By default {NEIGHBOURS}.")
    ] = None


class ReorderingFlags(CorpusFlags, _AnyPositionFlags):
    reordering: Annotated[Any, Flag("The sentences to build the word reordering task from.", "INPUT")] = None
    model: _PositionModelFlag = ()
    revision: RevisionFlag = None
    layers: LayersFlag = "all"
    sites: _AllSitesFlag = None
    combine: CombineFlag = None
    ablate: Annotated[Ablate, Flag("For --reordering: an ablation, as in extract.", "NAME")] = ()
    examples: Annotated[int | None, Flag(f"For --reordering: the number of examples. By default {EXAMPLES:,}.")] = None
    epochs: Annotated[
        int | None,
        Flag(
            f"For --reordering: the number of epochs. By default {EPOCHS}. "
            "The baselines that are trained from scratch get three times as many."
        ),
    ] = None
    pair_column: None = field(default=None, init=False)  # it reads single sentences, so it does not take this flag


class PositionFlags(AbsoluteFlags, EmbeddingFlags, ReorderingFlags):
    """Find where a model keeps word order, in one of three ways.

    \b
    layertap position tokens.store               # probe each layer and site for absolute position
    layertap position --model A --model B        # compare position embeddings
    layertap position --reordering corpus.txt    # find the word that was moved, from each layer
    """


class AttentionFlags(CorpusFlags, StudyFlags):
    """Measure what every head attends to, without storing the maps.

    \b
    layertap attention corpus.txt --plot heads.png
    layertap attention pairs.csv --pair-column second --model bert-base-uncased --model tuned

    INPUT may be anything that `extract` reads. Long records are truncated. The name L.H means head H of block L. Blocks
    count from 1, and heads from 0.
    """

    inputs: InputsArgument = field(kw_only=False)
    model: Annotated[
        PathLike | Iterable[PathLike],
        Flag("The model, as a Hugging Face id or a folder. Give two to compare them head by head.", "ID|FOLDER"),
    ] = (DEFAULT_MODEL,)
    revision: RevisionFlag = None
    layers: LayersFlag = "all"
    ablate: Annotated[
        Ablate, Flag("An ablation, as in extract: position, order, weights, head-uniform:L.H or head-zero:L.H.", "NAME")
    ] = ()
    max_length: MaxLengthFlag = None
    start_token: StartTokenFlag = None
    control_tokens: ControlTokensFlag = "auto"
    spacing: SpacingFlag = "auto"
    records: Annotated[
        str | int | Iterable[int] | None,
        Flag("Save the full attention maps of these records. Records count from 0.", "0,5,9-12"),
    ] = None
    maps: Annotated[PathLike | None, Flag("The .npz file for the maps of --records.", "FILE")] = None
    seed: Annotated[int, Flag("The seed for --ablate order and weights.", minimum=0)] = 0


class FinetuneFlags(CorpusFlags, StudyFlags):
    """Fine-tune a model, with or without position embeddings.

    \b
    layertap finetune reviews.csv --target label -o tuned                          # classify
    layertap finetune --train a.conll --test b.conll --target tag -o tuned         # tag
    layertap finetune squad.json --ablate position -o tuned                        # extract answers
    layertap finetune gap.tsv --task coreference -o tuned                          # and the other tasks

    INPUT may be anything that `extract` reads. You can give the saved checkpoint to other commands as --model, and its
    finetune.json to `report --results`. After an interruption, run the same command again to resume.
    """

    inputs: Annotated[Inputs | None, Argument("One corpus, as for `extract`, to be split by text.", "[INPUT]")] = field(
        default=None, kw_only=False
    )
    output: Annotated[PathLike, Flag("The checkpoint to write.", "FOLDER")] = field()
    train: Annotated[Inputs | None, Flag("The corpus to train on, in place of a single INPUT.", "INPUT")] = None
    dev: Annotated[
        Inputs | None, Flag("The corpus that decides which epoch is kept. By default, a tenth of --train.", "INPUT")
    ] = None
    test: Annotated[
        Inputs | None,
        Flag(
            "The corpus to test on. Several files are also scored one by one. By default, a tenth of --train.", "INPUT"
        ),
    ] = None
    task: Annotated[
        TaskFlag,
        Flag(
            "The task to train for. With a --target, `auto` classifies texts or tags words. Without one, it answers "
            "questions."
        ),
    ] = "auto"
    target: Annotated[str | None, Flag("The column of the labels, or of the summaries.", "COLUMN")] = None
    model: ModelFlag = DEFAULT_MODEL
    revision: RevisionFlag = None
    ablate: Annotated[Ablate, Flag("Train and save the model without its position embeddings.", "position")] = ()
    depth: Annotated[
        int | None, Flag("Keep only the model's word embeddings, frozen, and train this many new blocks on them.")
    ] = None
    heads: Annotated[
        int | None, Flag("For --depth: the number of attention heads in a block. By default, as many as the model has.")
    ] = None
    epochs: Annotated[int, Flag("The number of passes over the training split.")] = 3
    batch_size: Annotated[int, Flag("The number of inputs in each step.")] = 32
    learning_rate: Annotated[float, Flag("The peak learning rate, reached after a tenth of the steps.", "RATE")] = 5e-5
    max_length: MaxLengthFlag = None
    seed: Annotated[int, Flag("The seed for the split, the head and the training.", minimum=0)] = 0
    device: DeviceFlag = "auto"
    overwrite: Annotated[bool, Flag("Replace a checkpoint that finetune saved there.")] = False
