# SGLang's official image, with moe-plugin and its kernels. See docs/operating.md. From the repository's root:
#   docker build -f examples/deploy/sglang.Dockerfile -t moe-sglang .
ARG BASE=lmsysorg/sglang:v1.0.1
FROM ${BASE}

COPY . /opt/moe-plugin/source
RUN python3 -m pip install --no-cache-dir --break-system-packages /opt/moe-plugin/source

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
    SGLANG_CACHE_DIR=/data/sglang
VOLUME /data

# SGLang's health check waits for a token, which a long prompt holds up. After a failed one, a stop would not wait.
ENV SGLANG_HEALTH_CHECK_TIMEOUT=300
# The first start may have to download and pack a model. A failure counts from the first success on, or after two hours.
ENV HEALTH_URL=http://127.0.0.1:30000/health
HEALTHCHECK --start-period=2h --interval=30s --timeout=330s \
    CMD no_proxy="*" python3 -c "import sys, urllib.request; urllib.request.urlopen(sys.argv[1])" "$HEALTH_URL"

# On a stop, SGLang lets running requests finish, for as long as the --stop-timeout of `docker run` allows.
ENTRYPOINT ["sglang", "serve", "--model-path"]
# A model is named with its commit, or a new upload would be downloaded and packed at the next start.
CMD ["Qwen/Qwen3-30B-A3B-FP8", "--revision", "d206ba732169f29bb77fbf80fc2c4b81d4d30782", \
    "--context-length", "32768", "--host", "0.0.0.0"]
