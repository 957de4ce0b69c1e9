/* NVML and the CUDA driver for a made-up machine. FAKE_SM lists its cards in bus order, as in "70,90".
   As the real driver does, the CUDA half puts the fastest card first and applies CUDA_VISIBLE_DEVICES. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static int sm[8], order[8], visible;

static int cards(void) {
    return sscanf(getenv("FAKE_SM"), "%d,%d,%d,%d", sm, sm + 1, sm + 2, sm + 3);
}

int nvmlInitWithFlags(unsigned flags) { return getenv("FAKE_NVML_DOWN") ? 18 : 0; }
int nvmlShutdown(void) { return 0; }
int nvmlSystemGetCudaDriverVersion(int *version) { *version = atoi(getenv("FAKE_DRIVER")); return 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = cards(); return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, int **card) { *card = sm + index; return 0; }
int nvmlDeviceGetName(int *card, char *name, unsigned size) { sprintf(name, "Card %d", *card); return 0; }
int nvmlDeviceGetUUID(int *card, char *id, unsigned size) { sprintf(id, "GPU-ab%d-00", (int)(card - sm)); return 0; }
int nvmlDeviceGetCudaComputeCapability(int *card, int *major, int *minor) {
    *major = *card / 10, *minor = *card % 10;
    return 0;
}
int nvmlDeviceGetMemoryInfo(int *card, unsigned long long *memory) {
    *memory = 80ULL << 30;
    return *card == 121 ? 3 : 0;
}
int nvmlDeviceGetMigMode(int *card, unsigned *now, unsigned *pending) {
    *now = *pending = 1;
    return getenv("FAKE_MIG") ? 0 : 3;
}

int cuInit(unsigned flags) {
    FILE *log = fopen(getenv("FAKE_STARTS"), "a");
    fprintf(log, "%d\n", getpid());
    fclose(log);
    int count = cards(), fastest = 0, all[8], used = 1;
    for (int i = 1; i < count; i++) if (sm[i] > sm[fastest]) fastest = i;
    all[0] = fastest;
    for (int i = 0; i < count; i++) if (i != fastest) all[used++] = i;
    const char *only = getenv("CUDA_VISIBLE_DEVICES");
    visible = only ? 1 : count;
    memcpy(order, only ? all + atoi(only) : all, visible * sizeof(int));
    return 0;
}
int cuDeviceGetCount(int *count) { *count = visible; return 0; }
int cuDeviceGet(int *device, int index) { *device = order[index]; return 0; }
int cuDeviceGetName(char *name, int size, int device) {
    sprintf(name, getenv("FAKE_MIG") ? "Card %d MIG" : "Card %d", sm[device]);
    return 0;
}
int cuDeviceTotalMem_v2(size_t *bytes, int device) { *bytes = 10ULL << 30; return 0; }
int cuDeviceGetAttribute(int *value, int attribute, int device) {
    *value = attribute == 75 ? sm[device] / 10 : attribute == 76 ? sm[device] % 10 : 98304;
    return attribute == 75 || attribute == 76 || attribute == 97 ? 0 : 1;
}
