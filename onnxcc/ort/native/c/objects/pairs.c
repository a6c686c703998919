/* Pairs of keys and values, in the order of their insertion. Options and metadata use them too. */

struct OrtKeyValuePairs {
  size_t count;
  char **keys, **values;
};

static const OrtKeyValuePairs NO_PAIRS;

static size_t position_of(const OrtKeyValuePairs *pairs, const char *key) {
  size_t position = 0;
  while (position < pairs->count && !equals(pairs->keys[position], key))
    position++;
  return position;
}

static const char *GetKeyValue(const OrtKeyValuePairs *pairs, const char *key) {
  size_t position = key ? position_of(pairs, key) : pairs->count;
  return position < pairs->count ? pairs->values[position] : NULL;
}

static void AddKeyValuePair(OrtKeyValuePairs *pairs, const char *key, const char *value) {
  if (!key || !value)
    return;
  size_t position = position_of(pairs, key), count = pairs->count;
  if (position == count) {
    *APPEND(pairs->keys, count) = copy_text(key);
    *APPEND(pairs->values, pairs->count) = NULL;
  }
  set_text(&pairs->values[position], value);
}

static void RemoveKeyValuePair(OrtKeyValuePairs *pairs, const char *key) {
  size_t position = key ? position_of(pairs, key) : pairs->count;
  if (position == pairs->count)
    return;
  free(pairs->keys[position]);
  free(pairs->values[position]);
  size_t bytes = (--pairs->count - position) * sizeof(char *);
  memmove(pairs->keys + position, pairs->keys + position + 1, bytes);
  memmove(pairs->values + position, pairs->values + position + 1, bytes);
}

static void GetKeyValuePairs(const OrtKeyValuePairs *pairs, const char *const **keys,
                             const char *const **values, size_t *count) {
  *keys = (const char *const *)pairs->keys;
  *values = (const char *const *)pairs->values;
  *count = pairs->count;
}

static OrtStatus *add_pairs(OrtKeyValuePairs *pairs, const char *const *keys,
                            const char *const *values, size_t count) {
  for (size_t i = 0; i < count; i++) {
    if (!keys[i] || !values[i] || !*keys[i])
      return refuse("option %zu lacks its key or its value", i);
    AddKeyValuePair(pairs, keys[i], values[i]);
  }
  return NULL;
}

static void add_number(OrtKeyValuePairs *pairs, const char *key, int64_t number) {
  FREED char *text = format("%" PRId64, number);
  AddKeyValuePair(pairs, key, text);
}

static int64_t number_in(const OrtKeyValuePairs *pairs, const char *key) {
  const char *text = GetKeyValue(pairs, key);
  return text ? strtoll(text, NULL, 10) : 0;
}

static OrtKeyValuePairs copy_pairs(const OrtKeyValuePairs *pairs) {
  OrtKeyValuePairs copy = {pairs->count, NEW(char *, pairs->count), NEW(char *, pairs->count)};
  for (size_t i = 0; i < pairs->count; i++) {
    copy.keys[i] = copy_text(pairs->keys[i]);
    copy.values[i] = copy_text(pairs->values[i]);
  }
  return copy;
}

static void clear_pairs(OrtKeyValuePairs *pairs) {
  for (size_t i = 0; i < pairs->count; i++) {
    free(pairs->keys[i]);
    free(pairs->values[i]);
  }
  free(pairs->keys);
  free(pairs->values);
  *pairs = (OrtKeyValuePairs){0};
}

static void CreateKeyValuePairs(OrtKeyValuePairs **out) { *out = NEW(OrtKeyValuePairs, 1); }

static void ReleaseKeyValuePairs(OrtKeyValuePairs *pairs) {
  if (pairs)
    clear_pairs(pairs);
  free(pairs);
}
