/* The part of Bionic's pthread.h that the runtime uses, with the sizes of its 64-bit ABI. */
#pragma once

#include <stdint.h>

typedef long pthread_t;
typedef int pthread_once_t;
typedef struct pthread_attr pthread_attr_t;
typedef struct { int32_t words[10]; } pthread_mutex_t;
typedef struct { int32_t words[12]; } pthread_cond_t;

#define PTHREAD_MUTEX_INITIALIZER {{0}}
#define PTHREAD_COND_INITIALIZER {{0}}

int pthread_create(pthread_t *thread, const pthread_attr_t *attributes, void *(*function)(void *),
                   void *argument);
int pthread_join(pthread_t thread, void **result);
int pthread_mutex_lock(pthread_mutex_t *mutex);
int pthread_mutex_unlock(pthread_mutex_t *mutex);
int pthread_cond_wait(pthread_cond_t *condition, pthread_mutex_t *mutex);
int pthread_cond_signal(pthread_cond_t *condition);
