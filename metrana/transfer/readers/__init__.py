"""The formats that can be imported. A format's reader takes the files of one folder, and their job."""
