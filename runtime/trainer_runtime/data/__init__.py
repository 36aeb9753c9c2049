"""From users' files to packed rows.

formats (bytes to records) -> records (to examples) -> chat -> tokens (to documents) -> corpus -> rows
"""

from trainer_runtime.data.chat.templates import find_templates
from trainer_runtime.data.corpus import Corpus, load_corpus
from trainer_runtime.data.images.placing import RowImage
from trainer_runtime.data.options import DataOptions, with_data_options
from trainer_runtime.data.prefixes.rows import pack_rows
from trainer_runtime.data.rows import Epoch, Packing, Row, empty_row
from trainer_runtime.data.tokenizer import TOKENIZER_FILES

__all__ = [
    "TOKENIZER_FILES",
    "Corpus",
    "DataOptions",
    "Epoch",
    "Packing",
    "Row",
    "RowImage",
    "empty_row",
    "find_templates",
    "load_corpus",
    "pack_rows",
    "with_data_options",
]
