-- Applies one update atomically: store.py's `Update` comes in and its `SyncResult` goes out.
--
--   usage:DAY              labels -> the totals of all writers    kept
--   days                   the days that may have usage           kept
--   seen:DAY               writer and labels -> totals so far,    40 days
--                          and replica -> its receipt
--   spend:PERIOD           account -> USD                         40 days
--   reserved               account -> USD, of all replicas
--   reserved:ID            account -> USD, of one replica         until its lease ends
--   leases                 replica -> when its lease ends
--   number:ID              the replica's last update              a week after its lease ends
--   rate:RATE              how much is used, and when             until it has refilled
--
-- All are in format v1. `usage` and `seen` are also in v2, with more labels and totals, as
-- store_rows.py explains. The spend of keys and backends is counted from v1, and of teams from v2.
--
-- Any of these can be lost. A sum is rebuilt here from its parts: `usage` from `seen`, and `spend`
-- from `usage`. Spend is also raised to the most that a replica has ever been told. Repairs take a
-- maximum and never add, so they can be repeated. If `seen` or a reservation is lost, the reply is
-- nil, and the replica resends what it knows.
--
-- Usage and spend get no expiry while they are in use, so neither a `volatile-*` eviction policy nor
-- a jump of the store's clock removes them.
--
-- Replicas of every release with format v1 run their own scripts on these keys. The first release
-- ignores receipts and the INTACT field, and has keys `since:*` of its own.

local prefixes, update = {v1 = ARGV[1], v2 = ARGV[2]}, cjson.decode(ARGV[3])
local prefix = prefixes.v1
local call = redis.call
local DAY_S, ROUNDING_USD = 86400, 1e-12
-- The place of `cost_usd` in usage.py's `Totals`.
local COST = 5
-- A field of `spend:PERIOD`, `reserved` and `seen:DAY`. A hash that was lost and then added to
-- lacks it.
local INTACT = 'intact'

local time = call('TIME')
local now = time[1] + time[2] / 1e6
local reserved_key, leases_key = prefix .. 'reserved', prefix .. 'leases'

local function key_of(kind, name, format)
  return prefixes[format or 'v1'] .. kind .. ':' .. name
end

local spend_keys = {day = key_of('spend', update.day), month = key_of('spend', update.month)}

-- Lua's own conversions keep 14 digits, or none after the point.
local function exact(number) return number == 0 and '0' or string.format('%.17g', number) end

-- Sums of the same floats differ with their order.
local function exceeds(a, b) return a > b + math.abs(b) * 1e-9 + ROUNDING_USD end

local function get(key, field) return tonumber(call('HGET', key, field)) or 0 end

local function to_table(flat, parse)
  local fields = {}
  for i = 1, #flat, 2 do fields[flat[i]] = parse(flat[i + 1]) end
  return fields
end

local function get_numbers(key) return to_table(call('HGETALL', key), tonumber) end

local function replace_numbers(key, old, new)
  for field, number in pairs(new) do
    if number ~= old[field] then call('HSET', key, field, exact(number)) end
  end
  for field in pairs(old) do
    if not new[field] then call('HDEL', key, field) end
  end
end

local function add_to(sums, numbers)
  for field, number in pairs(numbers) do sums[field] = (sums[field] or 0) + number end
  return sums
end

---- Usage

local function get_totals(key, field) return cjson.decode(call('HGET', key, field) or '[]') end

local function set_totals(key, field, totals)
  local texts = {}
  for i, total in ipairs(totals) do texts[i] = exact(total) end
  call('HSET', key, field, '[' .. table.concat(texts, ',') .. ']')
end

local function accounts_of(labels, format)
  local key, _, backend, team = unpack(cjson.decode(labels))
  if format == 'v1' then return {'key:' .. key, 'backend:' .. backend} end
  return team ~= '' and {'team:' .. team} or {}
end

-- Raises `usage` to the sum of `seen`. Returns what `usage` holds beyond that, by labels: the usage
-- whose writers are no longer known, because `seen` was lost.
local unattributed_by_key = {}
local function reconcile(usage_key, seen_key)
  if unattributed_by_key[usage_key] then return unattributed_by_key[usage_key] end
  local seen_sums = {}
  for field, totals in pairs(to_table(call('HGETALL', seen_key), cjson.decode)) do
    local labels = field:match('%[.*')
    if labels then seen_sums[labels] = add_to(seen_sums[labels] or {}, totals) end
  end
  local unattributed = to_table(call('HGETALL', usage_key), cjson.decode)
  for labels, seen in pairs(seen_sums) do
    local sums, rest, is_short = unattributed[labels] or {}, {}, not unattributed[labels]
    for i = 1, math.max(#sums, #seen) do
      local sum, part = sums[i] or 0, seen[i] or 0
      is_short = is_short or exceeds(part, sum)
      sums[i], rest[i] = math.max(sum, part), exceeds(sum, part) and sum - part or 0
    end
    if is_short then set_totals(usage_key, labels, sums) end
    unattributed[labels] = rest
  end
  unattributed_by_key[usage_key] = unattributed
  return unattributed
end

local function restore_usage(day)
  for format in pairs(prefixes) do
    local usage_key, seen_key = key_of('usage', day, format), key_of('seen', day, format)
    if call('EXISTS', usage_key) == 0 and call('EXISTS', seen_key) == 1 then
      reconcile(usage_key, seen_key)
      call('SADD', prefix .. 'days', day)
    end
  end
end

-- `earlier` is what the store was given of this row before, or null if that is `totals`.
-- Returns whether the store had forgotten some of it.
local function deliver(format, writer, day, labels, totals, earlier)
  local usage_key, seen_key = key_of('usage', day, format), key_of('seen', day, format)
  local seen, unattributed = get_totals(seen_key, writer .. labels), nil
  local is_news = #seen == 0
  for i, total in ipairs(totals) do is_news = is_news or total > (seen[i] or 0) end
  if not is_news then return false end
  if earlier == cjson.null then earlier = totals end
  local has_forgotten = false
  for i, total in ipairs(earlier) do has_forgotten = has_forgotten or total > (seen[i] or 0) end
  if has_forgotten then
    -- An intact `seen` knows the writer of all usage, which saves reading the whole day.
    local is_intact = call('HEXISTS', seen_key, INTACT) == 1
    unattributed = not is_intact and reconcile(usage_key, seen_key)[labels] or {}
  end
  local new_usd = totals[COST] - math.max(seen[COST] or 0, earlier[COST] or 0)
  local sums = get_totals(usage_key, labels)
  for i, total in ipairs(totals) do
    local gain = math.max(total - (seen[i] or 0), 0)
    if unattributed and unattributed[i] then
      -- The sums may still hold what `seen` has forgotten.
      local held = math.min(math.max((earlier[i] or 0) - (seen[i] or 0), 0), unattributed[i])
      gain, unattributed[i] = gain - held, unattributed[i] - held
    end
    seen[i], sums[i] = math.max(total, seen[i] or 0), (sums[i] or 0) + gain
  end
  set_totals(usage_key, labels, sums)
  set_totals(seen_key, writer .. labels, seen)
  for _, account in ipairs(new_usd > 0 and accounts_of(labels, format) or {}) do
    call('HINCRBYFLOAT', key_of('spend', day), account, exact(new_usd))
    call('HINCRBYFLOAT', key_of('spend', day:sub(1, 7)), account, exact(new_usd))
  end
  return has_forgotten
end

-- Lets the keys of old days expire, and keeps the others. A wrong clock's work is undone when it
-- returns, as that changes the day again.
local function expire_old_days()
  local function keep(key, is_recent)
    if is_recent then
      call('PERSIST', key)
    elseif call('TTL', key) == -1 then
      call('EXPIRE', key, 5 * DAY_S)
    end
  end
  local oldest_day = update.recent_days[1]
  call('SADD', prefix .. 'days', update.day)
  for _, day in ipairs(call('SMEMBERS', prefix .. 'days')) do
    for format in pairs(prefixes) do keep(key_of('seen', day, format), day >= oldest_day) end
    keep(key_of('spend', day), day >= oldest_day)
    keep(key_of('spend', day:sub(1, 7)), day:sub(1, 7) >= oldest_day:sub(1, 7))
  end
end

---- Spend

local function raise_spend(key, account, usd)
  if exceeds(usd, get(key, account)) then call('HSET', key, account, exact(usd)) end
end

local function recount_day(day)
  local spend_key, sums = key_of('spend', day), {}
  if call('HEXISTS', spend_key, INTACT) == 1 then return end
  restore_usage(day)
  for format in pairs(prefixes) do
    local usage = to_table(call('HGETALL', key_of('usage', day, format)), cjson.decode)
    for labels, totals in pairs(usage) do
      for _, account in ipairs(accounts_of(labels, format)) do
        sums[account] = (sums[account] or 0) + totals[COST]
      end
    end
  end
  for account, usd in pairs(sums) do raise_spend(spend_key, account, usd) end
  if next(sums) or day == update.day then call('HSET', spend_key, INTACT, 0) end
end

-- Raises today's and this month's spend to what the ledger shows, unless they are intact.
local function recount_spend()
  recount_day(update.day)
  if call('HEXISTS', spend_keys.month, INTACT) == 1 then return end
  local sums = {}
  for day_of_month = 1, 31 do
    local day = string.format('%s-%02d', update.month, day_of_month)
    recount_day(day)
    add_to(sums, get_numbers(key_of('spend', day)))
  end
  for account, usd in pairs(sums) do raise_spend(spend_keys.month, account, usd) end
  call('HSET', spend_keys.month, INTACT, 0)
end

---- Rates: the token bucket of backends/token_bucket.py, stored as the amount used

local function set_used(rate, size, amount)
  local key = key_of('rate', rate)
  call('HSET', key, 'used', exact(amount), 'at', exact(now))
  call('EXPIRE', key, math.min(math.ceil(amount * 60 / size) + 1, 40 * DAY_S))
end

local function used(rate, size)
  local amount, at = unpack(call('HMGET', key_of('rate', rate), 'used', 'at'))
  if not amount then return 0 end
  -- The store's clock has gone back. Refill from now, not from when it has caught up.
  if tonumber(at) > now then set_used(rate, size, tonumber(amount)) end
  return math.max(amount - math.max(now - at, 0) * size / 60, 0)
end

local function take(rate, size, amount)
  set_used(rate, size, math.max(used(rate, size) + amount, 0))
end

---- The update. First: does the store still have all that it confirmed?

local number_key = key_of('number', update.replica)
local last = tonumber(call('GET', number_key)) or 0
if last < update.confirmed then return nil end
if last >= update.number then return redis.error_reply('ERR a later update has overtaken this') end
-- A store that is full or read-only refuses a script at its first write, so nothing is half done.
call('SET', number_key, update.number)

for day, receipt in pairs(update.receipts) do
  for format in pairs(prefixes) do
    if get(key_of('seen', day, format), update.replica) < receipt then return nil end
  end
end

local leases = to_table(call('ZRANGE', leases_key, 0, -1, 'WITHSCORES'), tonumber)
local stored_total, reserved_by, expected_total = get_numbers(reserved_key), {}, {}
for replica in pairs(leases) do
  reserved_by[replica] = get_numbers(key_of('reserved', replica))
  add_to(expected_total, reserved_by[replica])
end
local stored_own = reserved_by[update.replica] or get_numbers(key_of('reserved', update.replica))
if update.confirmed > 0 then
  if not stored_total[INTACT] then return nil end
  for account, usd in pairs(stored_total) do
    if exceeds(usd, expected_total[account] or 0) then return nil end
  end
end

---- Repair

if update.is_new_day then expire_old_days() end
for _, day in ipairs(update.recent_days) do restore_usage(day) end
if #update.watched > 0 then recount_spend() end
for _, watched in ipairs(update.watched) do
  local account, known_day_usd, known_month_usd = unpack(watched)
  raise_spend(spend_keys.day, account, known_day_usd)
  raise_spend(spend_keys.month, account, known_month_usd)
end

---- Record usage

local delivered_days, resent_days = {}, {}
for _, row in ipairs(update.rows) do
  local day = row[3]
  if not delivered_days[day] then
    delivered_days[day] = true
    restore_usage(day)
    for format in pairs(prefixes) do
      local seen_key = key_of('seen', day, format)
      local is_new = call('EXISTS', key_of('usage', day, format)) == 0
      if is_new then call('HSET', seen_key, INTACT, 0) end
      call('HSET', seen_key, update.replica, update.number)
    end
    call('SADD', prefix .. 'days', day)
  end
  if deliver(unpack(row)) and not resent_days[day] then
    resent_days[day] = true
    -- Spend may or may not include what is resent, so it must be counted again.
    call('HDEL', key_of('spend', day), INTACT)
    call('HDEL', key_of('spend', day:sub(1, 7)), INTACT)
  end
end
if next(resent_days) and #update.watched > 0 then recount_spend() end
for _, correction in ipairs(update.corrections) do take(unpack(correction)) end

---- Renew and end leases

local function end_lease(replica)
  call('ZREM', leases_key, replica)
  call('DEL', key_of('reserved', replica))
  call('EXPIRE', key_of('number', replica), 7 * DAY_S)
end

-- If this replica's own lease has run out, the store's clock may have jumped ahead, so the others
-- get one more lease. A lease that ends far too late was given before the clock went back.
local renewed_until = now + update.lease_s
local is_late = leases[update.replica] and leases[update.replica] <= now
local own, others, replicas = update.reserved, {}, 1
leases[update.replica] = nil
for replica, ends_at in pairs(leases) do
  if ends_at <= now and not is_late then
    end_lease(replica)
  else
    if ends_at <= now or ends_at > renewed_until + 60 then
      call('ZADD', leases_key, exact(renewed_until), replica)
    end
    add_to(others, reserved_by[replica])
    replicas = replicas + 1
  end
end

---- Reserve

local function reserved_usd(account) return (own[account] or 0) + (others[account] or 0) end

local function decide(request)
  for i, cap in ipairs(request.caps) do
    local account, period, limit = unpack(cap)
    local usd = get(spend_keys[period], account) + reserved_usd(account) + request.usd
    if usd > limit + ROUNDING_USD then return {'cap', i - 1} end
  end
  for i, charge in ipairs(request.rates) do
    local rate, size, amount = unpack(charge)
    local missing = used(rate, size) - math.max(size - amount, 0)
    if missing > 0 then return {'rate', i - 1, exact(missing * 60 / size)} end
  end
  for _, account in ipairs(request.accounts) do own[account] = (own[account] or 0) + request.usd end
  for _, charge in ipairs(request.rates) do take(unpack(charge)) end
  return {'none'}
end

local results, balances = {}, {}
for i, request in ipairs(update.reserve_requests) do results[i] = cjson.encode(decide(request)) end
for i, watched in ipairs(update.watched) do
  local account = watched[1]
  balances[i] = cjson.encode({
    exact(get(spend_keys.day, account)), exact(get(spend_keys.month, account)),
    exact(reserved_usd(account)), exact(others[account] or 0),
  })
end

local total = add_to({[INTACT] = 0}, others)
if update.is_leaving then
  end_lease(update.replica)
else
  call('ZADD', leases_key, exact(renewed_until), update.replica)
  replace_numbers(key_of('reserved', update.replica), stored_own, own)
  add_to(total, own)
end
replace_numbers(reserved_key, stored_total, total)
-- As one JSON string, because the client would take 0.1 s to parse 5,000 lists.
return string.format(
  '[%d,[%s],[%s]]', replicas, table.concat(results, ','), table.concat(balances, ','))
