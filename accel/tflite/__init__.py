"""The runtime's ABI: its structs, what its contexts can be asked, and its graph's reader."""
