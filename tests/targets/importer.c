/* A library that calls libunmovable's function without naming that library. */
int unmovable(int);

int call_it(void)
{
    return 1 + unmovable(1);
}
