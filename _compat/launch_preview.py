"""The released pattern of the characters that `pipetune data` escaped."""

import re

ESCAPED = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069⟦⟧]")
