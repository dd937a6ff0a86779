"""Verification: does a trial compute what plain eager fp32 on one rank computes?"""
