"""Subjects on DeepEP V2: `ElasticBuffer`, which later releases call `EPBuffer`."""
