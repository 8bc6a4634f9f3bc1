"""Advice on how many replicas each hourly backend should have. `docs/scaling.md` has the method.

scaling.py   the surface: what the policy reports, and what replicas of the gateway share
counting.py  what one request counts for
period.py    what one backend was asked for in ten seconds, and what it lost
overflow.py  how much of that would be lost with another number of replicas
trend.py     whether the traffic is rising
advisor.py   the number that costs least, and when to change it
"""
