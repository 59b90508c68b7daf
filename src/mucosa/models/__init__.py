"""The networks: encoders, heads and ensembles of them."""

import os

# Read once, when the Hugging Face client is first imported.
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
