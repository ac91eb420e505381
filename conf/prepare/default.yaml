# action=prepare tokenizes with data.tokenizer, and with bytes if that is null.
inputs: [] # files, folders and globs. Without any, it checks data.paths and fills data.cache_dir.
output: null # the prefix of the .bin and .idx files; `tokens` in the run's folder
overwrite: false
format: auto # by the file's name and content
field: text # of a JSON record or a Parquet row
documents: file # what one document of a text file is: the file, a paragraph or a line
encoding: null # UTF-8, UTF-16 and UTF-32 are recognized
end_token: null # ends each document; the tokenizer's end of sequence
special_tokens: false # whether text such as <|im_start|> becomes that token
skip_broken: false # report a broken record and go on
max_record_mib: 16
workers: null # one for each core
