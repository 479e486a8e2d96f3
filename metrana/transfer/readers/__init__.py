"""One module for each format that can be imported. Each has `read(files, job)`, for the files of one folder."""
