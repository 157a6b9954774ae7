"""Building candidates in a worker process, and measuring them against FP32."""
