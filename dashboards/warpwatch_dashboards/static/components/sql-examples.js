// Queries to start from.

export const EXAMPLES = {
  "Utilisation by workload": `SELECT toStartOfTenMinutes(time) AS time, workload, round(avg(util_pct), 1) AS util_pct
FROM workload_samples_1m
WHERE time > now() - INTERVAL 6 HOUR
GROUP BY ALL ORDER BY time`,
  "Hottest GPUs": `SELECT host, gpu, max(temp_c_max) AS temp_c
FROM samples_1h
WHERE time > now() - INTERVAL 1 DAY
GROUP BY ALL ORDER BY temp_c DESC LIMIT 20`,
  "Busy but hollow": `SELECT workload, round(avg(util_pct) - avg(sm_active_pct), 1) AS util_less_sm_activity
FROM workload_samples_1h
WHERE time > now() - INTERVAL 1 DAY AND sm_active_pct IS NOT NULL
GROUP BY ALL ORDER BY 2 DESC`,
  "Slowest kernels": `SELECT workload, name, round(avg(mean_us), 1) AS mean_us
FROM capture_kernels
WHERE time > now() - INTERVAL 7 DAY
GROUP BY ALL ORDER BY 3 DESC LIMIT 20`,
  "Xids and other events": `SELECT * FROM (
  SELECT time, host, gpu, kind, code, message FROM events
  UNION ALL -- Imported Xids are in the samples alone.
  SELECT time, host, gpu, 'xid', toInt64(xid), '' FROM samples
  WHERE xid > 0 AND host GLOBAL IN (
    SELECT host FROM samples_1h WHERE xid > 0 EXCEPT SELECT host FROM events WHERE kind = 'xid')
) ORDER BY time DESC LIMIT 100`,
  "Tables": "SHOW TABLES",
  "Columns of samples": "DESCRIBE TABLE samples",
};
