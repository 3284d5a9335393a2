"""Sequence taggers that take sentences of words and return tags, as strings."""

from jhmm.tagging.base import Tagger, tag, tag_marginals
from jhmm.tagging.crf import CRFTagger, fit_crf
from jhmm.tagging.defaults import default_features
from jhmm.tagging.files import read_conllu, read_tagged
from jhmm.tagging.hmm import HMMTagger, fit_hmm
from jhmm.tagging.metrics import SpanScores, accuracy, many_to_one_accuracy, one_to_one_accuracy, span_f1, span_scores
from jhmm.tagging.spans import Span, forbidden_moves, to_spans
from jhmm.tagging.unsupervised import UnsupervisedTagger, fit_unsupervised
from jhmm.tagging.vocabulary import Vocabulary

__all__ = [
    "CRFTagger",
    "HMMTagger",
    "Span",
    "SpanScores",
    "Tagger",
    "UnsupervisedTagger",
    "Vocabulary",
    "accuracy",
    "default_features",
    "fit_crf",
    "fit_hmm",
    "fit_unsupervised",
    "forbidden_moves",
    "many_to_one_accuracy",
    "one_to_one_accuracy",
    "read_conllu",
    "read_tagged",
    "span_f1",
    "span_scores",
    "tag",
    "tag_marginals",
    "to_spans",
]
