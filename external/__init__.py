"""The ranks' side of an external fleet, which its user starts, and which shares no disk with the coordinator."""
