"""Limits on a model's small files, which hold both in its folder and in a checkpoint that embeds them."""

import re

MAX_FILE_BYTES = 256_000_000  # of one embedded file; the largest tokenizers are about 35 MB
# A plain name, or a named chat template in its folder. Nothing that could leave the folder it is unpacked in.
FILE_NAME = re.compile(r"(additional_chat_templates/)?\w[\w .+-]{0,200}")
