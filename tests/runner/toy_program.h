/* A small transformer of awkward sizes and random weights. Its first layer sees everything, and its
 * second has a window and a cache group of its own. */
#pragma once

#include "program/program.h"

enum {
    TOY_VOCABULARY = 101,
    TOY_WIDTH = 52,
    TOY_HEADS = 6,
    TOY_KV_HEADS = 2,
    TOY_HEAD_SIZE = 20,
    TOY_LAYERS = 2,
    TOY_WINDOW = 21,
    TOY_BLOCK_SIZE = 4,
    TOY_PAGE_BYTES = 2 * TOY_KV_HEADS * TOY_BLOCK_SIZE * TOY_HEAD_SIZE * 4,
};

typedef struct toy_program {
    mr_program program;
    mr_op ops[2 + 5 * TOY_LAYERS];
    mr_weight weights[1 + 7 * TOY_LAYERS];
    mr_weight_array arrays[1 + 7 * TOY_LAYERS];
    char names[1 + 7 * TOY_LAYERS][16];
    int n_weights;
    float norm[TOY_WIDTH], frequencies[TOY_HEAD_SIZE / 2];
} toy_program;

void build_toy_program(toy_program *toy);
