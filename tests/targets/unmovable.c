/* A library whose function starts with a loop, and so cannot take a jump; in two versions, and as an IFUNC. */
#define LOOPS(name, result) \
    ".globl " #name "; .type " #name ", @function; " #name ": 1: dec %edi; jg 1b; mov $" #result ", %eax; ret; .size " #name ", . - " #name "\n"

__asm__(".text\n" LOOPS(unmovable, 1) LOOPS(old_one, 10) LOOPS(new_one, 20)
        ".symver old_one, versioned@V1; .symver new_one, versioned@@V2\n");

static int chosen(int value)
{
    return value + 300;
}

static int (*choose(void))(int)
{
    return chosen;
}

int picked(int) __attribute__((ifunc("choose")));
