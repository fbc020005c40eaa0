// The product of two large plain matrices on Hopper. One work-group stays on each multiprocessor
// and takes tile after tile. Its last warpgroup only has the copy engine (TMA) fill the ring. The
// others form SLICES teams, which take turns: one multiplies while the other finishes its tile.

#define STEP (A_QUADS * PER_QUAD)
#define MULTIPLIERS (TEAM * SLICES)

// After the ring lie the two tensor maps, and for each stage two barriers of 8 bytes.
#define MAPS (LOCAL_ADDRESS(ring) + 16 * STAGES * STAGE_QUADS)
#define FILLED(stage) (MAPS + 256 + 16 * (stage))
#define EMPTIED(stage) (FILLED(stage) + 8)

#define ON_BARRIER(instruction, barrier, count)                                                   \
    PTX(SM_90A instruction " [%0], %1;" : : "r"(barrier), "n"(count) : "memory")

// A place in the ring. A barrier tells one lap from the next by parity.
typedef struct {
    int stage, lap;
} Position;

INLINE Position after(Position at) {
    return at.stage == STAGES - 1 ? (Position){0, at.lap ^ 1} : (Position){at.stage + 1, at.lap};
}

INLINE void await(uint barrier, int lap) {
    PTX(SM_90A "{ .reg .pred done; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
               " @!done bra AGAIN; }"
        :
        : "r"(barrier), "r"(lap)
        : "memory");
}

#define SET_FIELD(field, operands, value)                                                         \
    PTX(SM_90A "tensormap.replace.tile." field " [%0], " operands ";"                             \
        :                                                                                         \
        : "r"(map), value                                                                         \
        : "memory")
#define SET_WORD(field, value) SET_FIELD(field ".shared::cta.b1024.b32", "%1", "n"(value))
#define SET_AXIS(axis, size, box)                                                                 \
    SET_FIELD("global_dim.shared::cta.b1024.b32", #axis ", %1", "r"(size));                       \
    SET_FIELD("box_dim.shared::cta.b1024.b32", #axis ", %1", "r"(box));                           \
    SET_FIELD("element_stride.shared::cta.b1024.b32", #axis ", %1", "r"(1))
#define SET_STRIDE(below, elements)                                                               \
    SET_FIELD("global_stride.shared::cta.b1024.b64", #below ", %1", "l"((elements) * sizeof(IN)))

// Starts a tensor map of lines along k, which arrive swizzled, and as zeros past any edge.
#define START_MAP(rank, start)                                                                    \
    SET_FIELD("global_address.shared::cta.b1024.b64", "%1", "l"((ulong)(start)));                 \
    SET_WORD("rank", rank - 1);                                                                   \
    SET_WORD("elemtype", HALVES ? 1 : 2);                                                         \
    SET_WORD("swizzle_mode", 3);                                                                  \
    SET_AXIS(0, p.k, STEP)

INLINE void map_a(uint map, __global const IN *a, const Layout p) {
    START_MAP(2, a);
    SET_AXIS(1, p.m, ROWS);
    SET_STRIDE(0, (ulong)p.a_image);
}

// Three axes more put the columns in the order of COLUMN_IN, within runs of RUN.
#define RUN (OCTETS ? 32 : 16)
INLINE void map_b(uint map, __global const IN *b, const Layout p) {
    const ulong line = p.b_line;
    START_MAP(5, b);
    SET_AXIS(1, 2, 2);
    SET_STRIDE(0, line);
    SET_AXIS(2, 4, 4);
    SET_STRIDE(1, RUN / 4 * line);
    SET_AXIS(3, RUN / 8, RUN / 8);
    SET_STRIDE(2, 2 * line);
    SET_AXIS(4, p.n / RUN, COLUMNS / RUN);
    SET_STRIDE(3, RUN * line);
}

// Has a warp describe `a` or `b`. The copy engine reads the map from global memory, by the generic
// address that this returns.
INLINE ulong described_operand(__local float4 *ring, bool is_b, __global const IN *operand,
                               __global int *to, const Layout p, int lane) {
    const uint map = MAPS + 128 * is_b;
    ((__local int *)(ring + STAGES * STAGE_QUADS))[32 * is_b + lane] = 0;
    PTX("bar.warp.sync -1;" : : : "memory");
    if (lane == 0 && is_b) map_b(map, operand, p);
    if (lane == 0 && !is_b) map_a(map, operand, p);
    PTX("bar.warp.sync -1;" : : : "memory");
    PTX(SM_90A "tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic.release.gpu"
               ".sync.aligned [%0], [%1], 128;"
        :
        : "l"((ulong)to), "r"(map)
        : "memory");
    ulong address;
    PTX("cvta.global.u64 %0, %1;" : "=l"(address) : "l"((ulong)to));
    PTX(SM_90A "fence.proxy.tensormap::generic.acquire.gpu [%0], 128;" : : "l"(address) : "memory");
    PTX(SM_90A "cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;" : : : "memory");
    return address;
}

#define COPY_TILE(rank, to, quads, zeros, line)                                                   \
    ON_BARRIER("mbarrier.arrive.expect_tx.shared::cta.b64 _,", FILLED(at.stage), 16 * (quads));   \
    PTX(SM_90A "cp.async.bulk.tensor." rank ".shared::cluster.global.mbarrier::complete_tx::bytes" \
               " [%0], [%1, {%3, " zeros "%4}], [%2];"                                            \
        :                                                                                         \
        : "r"(LOCAL_ADDRESS(to)), "l"(map), "r"(FILLED(at.stage)), "r"(k), "r"(line)              \
        : "memory")

#define ACROSS ((uint)(p.n + COLUMNS - 1) / COLUMNS)
#define TILES (ACROSS * ((p.m + ROWS - 1) / ROWS))
#define GROUPS ((uint)get_num_groups(0))

// What one work-item does for `a`, and another for `b`: copies it for each of the group's tiles.
INLINE void fill_ring(__local float4 *ring, bool is_b, ulong map, const Layout p) {
    Position at = {0, 1};
    ROLLED for (uint tile = get_group_id(0); tile < TILES; tile += GROUPS) {
        const int row = tile / ACROSS * ROWS, run = tile % ACROSS * (COLUMNS / RUN);
        ROLLED for (int k = 0; k < p.k; k += STEP, at = after(at)) {
            __local float4 *const stage = ring + at.stage * STAGE_QUADS;
            await(EMPTIED(at.stage), at.lap);
            if (is_b) {
                COPY_TILE("5d", stage + A_TILE, STAGE_QUADS - A_TILE, "0, 0, 0, ", run);
            } else {
                COPY_TILE("2d", stage, A_TILE, "", row);
            }
        }
    }
}

#define RELEASE(stage)                                                                            \
    if (item % 32 == 0)                                                                           \
    PTX(SM_90A "mbarrier.arrive.shared::cta.b64 _, [%0];" : : "r"(EMPTIED(stage)) : "memory")
#define TURN(action, team)                                                                        \
    PTX("bar." action " %0, %1;" : : "r"(1 + (team)), "n"(MULTIPLIERS) : "memory")

INLINE void empty_ring(__local float4 *ring, EPILOGUE_PARAMETERS, int team, int item) {
    const int first_row = uniform_in_warp(FIRST_ROW(item)), steps = (p.k + STEP - 1) / STEP;
    ROLLED for (uint turn = team; get_group_id(0) + turn * GROUPS < TILES; turn += SLICES) {
        const uint tile = get_group_id(0) + turn * GROUPS, done = turn * steps;
        const int row = tile / ACROSS * ROWS, column = tile % ACROSS * COLUMNS;
        Position at = {done % STAGES, done / STAGES % 2};
        prefetch_epilogue(EPILOGUE_ARGUMENTS, item, 0, row, column);
        Band bands[BANDS];
        UNROLLED(i, BANDS) UNROLLED(r, COLUMNS / 2) bands[i][r] = 0.0f;
        if (SLICES > 1 && turn) TURN("sync", team);
        int last = 0;
        ROLLED for (int step = 0; step < steps; step++, last = at.stage, at = after(at)) {
            await(FILLED(at.stage), at.lap);
            start_to_multiply(bands, ring + at.stage * STAGE_QUADS, first_row);
            AWAIT_WARPGROUP(1);
            if (step) RELEASE(last);
        }
        if (SLICES > 1 && tile + GROUPS < TILES) TURN("arrive", 1 - team);
        float4 sums[ITEM_ROWS][ITEM_QUADS];
        finish_multiplying(bands, sums);
        RELEASE(last);
        finish(sums, EPILOGUE_ARGUMENTS, item, 0, row, column);
    }
}

GROUP_KERNEL(ITEMS) gemm(INPUT(IN, a), INPUT(IN, b), OUTPUT(int, maps), EPILOGUE_OPERANDS) {
    __local float4 small_ring[1] __attribute__((aligned(1024)));
    __local float4 *const ring = enlarged(small_ring);
    const int id = get_local_id(0), warp = uniform_in_warp(id / 32);
    if (id < STAGES) {
        ON_BARRIER("mbarrier.init.shared::cta.b64", FILLED(id), 2);
        ON_BARRIER("mbarrier.init.shared::cta.b64", EMPTIED(id), TEAM / 32);
        SHOW_COPIES_TO_WARPGROUP();
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    // All warps start with an equal share of the registers, and those that multiply need more.
    if (warp >= MULTIPLIERS / 32) {
        PTX(SM_90A "setmaxnreg.dec.sync.aligned.u32 %0;" : : "n"(MULTIPLIERS > 256 ? 32 : 40));
        const int is_b = warp - MULTIPLIERS / 32;
        if (is_b > 1) return;
        __global int *const to = AT(maps, 64 * get_group_id(0) + 32 * is_b);
        const ulong map = described_operand(ring, is_b, is_b ? AT(b, 0) : AT(a, 0), to, p, id % 32);
        if (id % 32 == 0) fill_ring(ring, is_b, map, p);
    } else {
        PTX(SM_90A "setmaxnreg.inc.sync.aligned.u32 %0;" : : "n"(MULTIPLIERS > 256 ? 160 : 232));
        empty_ring(ring, EPILOGUE_ARGUMENTS, warp / (TEAM / 32), id % TEAM);
    }
}
