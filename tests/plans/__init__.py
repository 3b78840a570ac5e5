"""Finds calls of the public ops that reach every plan that the planners can choose.

survey.py proposes many thousand calls, cover.py asks the planners what each would launch and keeps the few that
together reach everything, and values.py holds a call's results to float64.
"""
