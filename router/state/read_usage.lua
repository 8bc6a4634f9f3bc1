-- Reads one day's usage in both formats at one moment, for store_rows.py to compare.
--
-- KEYS are the day's hashes in v1 and v2. ARGV[1] is a glob for the labels that are wanted in both,
-- and ARGV[2], if given, for more in v2. The reply is one JSON text, which a thread can parse.

local function add_matches(rows, key, pattern)
  local cursor = '0'
  repeat
    local page = redis.call('HSCAN', key, cursor, 'MATCH', pattern, 'COUNT', 1000)
    cursor = page[1]
    for i = 1, #page[2], 2 do rows[page[2][i]] = page[2][i + 1] end
  until cursor == '0'
  return rows
end

local v1, v2 = add_matches({}, KEYS[1], ARGV[1]), add_matches({}, KEYS[2], ARGV[1])
if ARGV[2] then add_matches(v2, KEYS[2], ARGV[2]) end
return cjson.encode({v1, v2})
