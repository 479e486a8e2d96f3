"""The folder that stands in for a store on a node with no network. `files` describes its layout."""
