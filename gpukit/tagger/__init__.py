"""The CRF discussion's semantic-role tagger: a user of gpukit, which the core never imports."""
