"""Guesses a pod's owner from the pod's name, for agents and logs that cannot ask Kubernetes."""

import re

# Kubernetes makes its random suffixes without vowels.
_RANDOM = "[bcdfghjklmnpqrstvwxz2456789]"
_SUFFIX = re.compile(rf"((-{_RANDOM}{{6,10}}|-\d+)?-{_RANDOM}{{5}}|-\d+)$")
# To fit 63 characters, Kubernetes cuts the name after 58, in or before a ReplicaSet's hash, and adds five.
_LONGEST_CHARS = 63
_CUT_SUFFIX = re.compile(rf"(-{_RANDOM}{{0,10}})?{_RANDOM}{{5}}$")


def guess_owner(pod: str) -> str:
    owner = _SUFFIX.sub("", pod)
    return _CUT_SUFFIX.sub("", pod) if owner == pod and len(pod) == _LONGEST_CHARS else owner
