# vLLM's official image, with moe-plugin and its kernels. See docs/operating.md. From the repository's root:
#   docker build -f examples/deploy/vllm.Dockerfile -t moe-vllm .
ARG BASE=vllm/vllm-openai:v0.36.0
FROM ${BASE}

COPY . /opt/moe-plugin/source
RUN python3 -m pip install --no-cache-dir /opt/moe-plugin/source

# Options of `moe-plugin build`. What is left out is compiled at each container's start, if it is needed.
ARG FORMATS="--format bf16 --format fp8 --format int4 --format mxfp4 --format nvfp4 \
    --format q2_k --format q3_k --format q4_k --format q5_k --format q6_k \
    --format q4_0 --format q5_0 --format q5_1 --format q8_0 \
    --format iq3_xxs --format iq3_s --format iq4_nl --format iq4_xs"
ARG TIERS=""
ARG GPUS="--arch 86 --arch 89 --arch 120"
ENV MOE_PLUGIN_CACHE_DIR=/opt/moe-plugin/kernels
RUN moe-plugin build $FORMATS $TIERS
RUN moe-plugin build --device cuda $FORMATS $GPUS

# Downloads and packed experts outlast the container. Flags win over these variables.
ENV MOE_PLUGIN_PLACEMENT=hybrid \
    MOE_PLUGIN_STORE=/data/experts \
    HF_HOME=/data/huggingface \
    VLLM_CACHE_ROOT=/data/vllm \
    VLLM_NO_USAGE_STATS=1
VOLUME /data

# The first start may have to download and pack a model. A failure counts from the first success on, or after two hours.
ENV HEALTH_URL=http://127.0.0.1:8000/health
HEALTHCHECK --start-period=2h --interval=30s --timeout=30s \
    CMD no_proxy="*" python3 -c "import sys, urllib.request; urllib.request.urlopen(sys.argv[1])" "$HEALTH_URL"

# On a stop, running requests have this long to finish. Give `docker run` a longer --stop-timeout.
ENV SHUTDOWN_SECONDS=300
ENTRYPOINT ["sh", "-c", "exec vllm serve \"$@\" --shutdown-timeout \"$SHUTDOWN_SECONDS\"", "vllm"]
# A model is named with its commit, or a new upload would be downloaded and packed at the next start.
CMD ["Qwen/Qwen3-30B-A3B-FP8", "--revision", "d206ba732169f29bb77fbf80fc2c4b81d4d30782", "--max-model-len", "32768"]
