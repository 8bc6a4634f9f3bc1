# All three accelerators, shared by several teams.
server: {host: 0.0.0.0, port: 8080}
backends:
  gpu:
    kind: vllm
    url: [http://gpu-1:8000/v1, http://gpu-2:8000/v1]
    model: openai/gpt-oss-120b
    price: {hourly: 8.18}           # for each of the two servers
  tpu:
    kind: tpu
    url: https://tpu.example.com/v1
    api_key: ${TPU_API_KEY}
    price: {input: 0.10, output: 0.40}
    spend_usd: {day: 100}
  groq:
    kind: groq
    api_key: ${GROQ_API_KEY}
    model: openai/gpt-oss-120b
    price: {input: 0.15, cached_input: 0.075, output: 0.60}
    spend_usd: {day: 200, month: 3000}
models:
  chat: {backends: [gpu, tpu, groq], class: interactive, aliases: ["claude-*"]}
classes:
  agent: {latency_ms: 15000, target: 0.99}
  private: {ttft_ms: 3000, only: [gpu]}
teams:
  product: {weight: 3, spend_usd: {month: 2000}}
  research: {weight: 1, rate: {requests_per_minute: 600}}
keys:
  web: {key: "${WEB_KEY}", team: product, class: realtime, spend_usd: {day: 50, month: 1000}}
  evals:
    key: ${EVALS_KEY}               # or, to rotate it with no restart, key_file: secrets/evals
    team: research
    classes: [batch, standard]
    max_in_flight: 64
    # expires: 2027-06-30
  ops: {key: "${OPS_KEY}", admin: true}
