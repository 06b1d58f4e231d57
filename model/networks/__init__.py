"""A network composes layers into one forward pass over a batch."""

from model.networks.decoder import Decoder
from model.networks.gemma import Gemma

NETWORKS = {"decoder": Decoder, "gemma": Gemma}  # by `Architecture.network`
