"""Limits on a model's small files, which apply both in its folder and in a checkpoint that embeds them."""

import re

MAX_FILE_BYTES = 256_000_000  # for each file; the largest tokenizers are about 35 MB
# A plain file name, or a named chat template. No such name can escape the folder that the file is unpacked in.
FILE_NAME = re.compile(r"(additional_chat_templates/)?\w[\w .+-]{0,200}")
