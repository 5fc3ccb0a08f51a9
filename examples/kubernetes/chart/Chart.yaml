apiVersion: v2
name: woq
description: Runs a woq recipe as a Job, or serves a checkpoint, on nodes that have the hardware that it asks for
version: 0.1.0
appVersion: 0.1.0
