kind: hub
name: Salesforce/wikitext
config: wikitext-2-raw-v1
split: test
skip_empty: false  # published perplexities join every row, the empty ones too
