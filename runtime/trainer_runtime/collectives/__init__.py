"""How ranks reach each other: `peers` for messages, and a transport for each kind of device."""
